"""Reads vLLM's `/metrics` page."""

import contextlib
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def read_metrics(page: str, prefix: str) -> dict[str, list[float | str]]:
    """Returns the values of each metric whose name starts with `prefix`. An unreadable one stays text.

    Only those lines are parsed, one at a time: the page is large, and a bad line must not hide the rest.
    """
    found: dict[str, list[float | str]] = defaultdict(list)
    starts = (prefix, f"# HELP {prefix}", f"# TYPE {prefix}")
    for line in (line for line in page.split("\n") if line.startswith(starts)):
        try:
            for family in text_string_to_metric_families(line):
                found[family.name] += (sample.value for sample in family.samples)
        except (ValueError, IndexError):
            found[prefix] += line.split()[-1:] if line.startswith(prefix) else []
    return found


def read_by_engine(page: str, name: str) -> dict[str, Sample]:
    """Returns one gauge's readable samples, with their labels, by the index of the engine core."""
    found: dict[str, Sample] = {}
    for line in (line for line in page.split("\n") if line.startswith((f"{name}{{", f"{name} "))):
        with contextlib.suppress(ValueError, IndexError):
            for family in text_string_to_metric_families(line):
                found |= {sample.labels.get("engine", ""): sample for sample in family.samples}
    return found
