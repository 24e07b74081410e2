"""A real Prometheus in the cluster's network, and promtool."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any, Self

import yaml

from tests.rigs.cluster.control import SCRIPT, Cluster, CommandError
from tests.rigs.paths import CACHE, RIGS
from tests.rigs.require import UNSUPPORTED, skip_unless_ci

PREFIX = CACHE / "cluster/prometheus"
Json = dict[str, Any]


def promtool(*args: str | Path, text: str = "") -> str:
    result = subprocess.run([RIGS / "cluster/promtool.sh", *args], input=text, capture_output=True, text=True)
    # promtool has an exit code 3 of its own, for lint.
    if result.returncode == UNSUPPORTED and "apt-get" in result.stderr:
        skip_unless_ci(result.stderr)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def _snake(document: Json) -> Json:
    return {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in document.items()}


def scrape_config(monitor: Json) -> Json:
    """What prometheus-operator makes of a PodMonitor, for the fields that the chart uses."""
    own, spec = monitor["metadata"], monitor["spec"]
    [endpoint] = spec["podMetricsEndpoints"]
    where = spec.get("namespaceSelector", {})
    namespaces = [] if where.get("any") else where.get("matchNames", [own["namespace"]])
    selector = [f"{key}={value}" for key, value in spec["selector"].get("matchLabels", {}).items()]
    for expression in spec["selector"].get("matchExpressions", []):
        assert expression["operator"] == "Exists"
        selector.append(expression["key"])
    meta = "__meta_kubernetes_"
    return {
        "job_name": f"podMonitor/{own['namespace']}/{own['name']}/0",
        "honor_labels": endpoint.get("honorLabels", False),
        "scrape_interval": endpoint["interval"],
        "tls_config": _snake(endpoint.get("tlsConfig", {})),
        "kubernetes_sd_configs": [
            {
                "role": "pod",
                "namespaces": {"names": namespaces},
                "selectors": [{"role": "pod", "label": ",".join(selector)}],
            }
        ],
        "relabel_configs": [
            {"action": "drop", "source_labels": [f"{meta}pod_phase"], "regex": "(Failed|Succeeded)"},
            {
                "action": "keep",
                "source_labels": [f"{meta}pod_container_port_name"],
                "regex": endpoint["port"],
            },
            {"target_label": "namespace", "source_labels": [f"{meta}namespace"]},
            {"target_label": "container", "source_labels": [f"{meta}pod_container_name"]},
            {"target_label": "pod", "source_labels": [f"{meta}pod_name"]},
            {"target_label": "job", "replacement": f"{own['namespace']}/{own['name']}"},
            {"target_label": "endpoint", "replacement": endpoint["port"]},
            *map(_snake, endpoint["relabelings"]),
        ],
    }


class Prometheus:
    def __init__(self, cluster: Cluster, folder: Path, config: Json, port: int) -> None:
        self._cluster, self._folder, self._config, self._address = (
            cluster,
            folder,
            config,
            f"127.0.0.1:{port}",
        )

    def __enter__(self) -> Self:
        subprocess.run([RIGS / "cluster/conda.sh", PREFIX, "prometheus=2.34.0"], check=True)
        kubeconfig = self._cluster.run("printenv", "KUBECONFIG").strip()
        for job in self._config["scrape_configs"]:
            for discovery in job["kubernetes_sd_configs"]:
                discovery["kubeconfig_file"] = kubeconfig
        (self._folder / "prometheus.yml").write_text(yaml.safe_dump(self._config))
        command = [SCRIPT, "exec", PREFIX / "bin/prometheus", f"--web.listen-address={self._address}"]
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, env=self._cluster.env, cwd=self._folder, stderr=log)
        try:
            retry = ("--retry", "180", "--retry-delay", "1", "--retry-connrefused")
            self._cluster.run("curl", "-sSf", *retry, f"http://{self._address}/-/ready")
        except CommandError as error:
            self.__exit__()
            raise CommandError((self._folder / "log").read_text()) from error
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()

    def api(self, path: str, **parameters: object) -> Any:
        options = [
            word for key, value in parameters.items() for word in ("--data-urlencode", f"{key}={value}")
        ]
        url = f"http://{self._address}/api/v1/{path}"
        return json.loads(self._cluster.run("curl", "-sS", "--fail-with-body", "--get", *options, url))[
            "data"
        ]

    def query(self, expr: str) -> list[tuple[dict[str, str], float]]:
        return [(each["metric"], float(each["value"][1])) for each in self.api("query", query=expr)["result"]]

    def values(self, expr: str) -> list[float]:
        return [value for _, value in self.query(expr)]
