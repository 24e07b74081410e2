"""Turns scrapes into a test for `promtool test rules`."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.rigs.cluster.prometheus import promtool
from tests.rigs.paths import REPO

RULES = REPO / "charts/glowplug/files/rules.yaml"
SCRAPES_A_MINUTE = 4


def selector(name, **labels):
    return name + "{" + ", ".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def samples_of(page, target):
    """A sample's own labels win over the target's, as with `honor_labels`."""
    families = text_string_to_metric_families(page.decode())
    return {selector(s.name, **target | s.labels): s.value for f in families for s in f.samples}


def run_rules(tmp_path, scrapes, checks):
    """A check is a number of scrapes, a query, and the labels and value of each series that it gives then."""
    series = [
        {
            "series": name,
            "values": " ".join(f"{each[name]:f}" if name in each else "stale" for each in scrapes),
        }
        for name in {name for scrape in scrapes for name in scrape}
    ]
    queries = [
        {
            "expr": expr,
            "eval_time": f"{(count - 1) * 60 // SCRAPES_A_MINUTE}s",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in expected.items()],
        }
        for count, expr, expected in checks
    ]
    test = {"interval": "15s", "input_series": series, "promql_expr_test": queries}
    file = tmp_path / "test.yaml"
    file.write_text(json.dumps({"rule_files": [str(RULES)], "evaluation_interval": "15s", "tests": [test]}))
    promtool("test", "rules", file)
