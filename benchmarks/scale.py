"""The operator with a large fleet, beside a bare kopf operator that writes only Deployments."""

import argparse
import json
import subprocess
import sys

from benchmarks.common import publish
from tests.rigs.cluster import control
from tests.rigs.paths import REPO

NAMES = {"kopf": "bare kopf", "glowplug": "glowplug"}


def measure(cluster: control.Cluster, subject: str, size: int, *, brief: bool) -> dict[str, str]:
    """Runs one measurement inside a new cluster's network. A brief one leaves out two steps."""
    with cluster.owned():
        cluster.up()
        cluster.kubectl("apply", "-f", REPO / "crds")
        cluster.kubectl("wait", "--for=condition=Established", "-f", REPO / "crds")
        print(f"{NAMES[subject]}, {size:,} resources", flush=True)
        command = [
            str(control.SCRIPT),
            "exec",
            sys.executable,
            "-m",
            "benchmarks.fleet.run",
            subject,
            str(size),
        ]
        command += ["brief"] * brief
        figures: dict[str, str] = json.loads(subprocess.check_output(command, env=cluster.env, cwd=REPO))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--subjects", nargs="+", choices=NAMES, default=list(NAMES))
    options = parser.parse_args()
    if reason := control.why_not():
        sys.exit(f"Cannot run: {reason}.")
    cluster = control.Cluster("bench")
    cluster.install()
    columns = {
        f"{NAMES[subject]}, {size:,}": measure(cluster, subject, size, brief=size < max(options.sizes))
        for size in options.sizes
        for subject in options.subjects
    }
    publish("scale", "Operator, resources", columns)


if __name__ == "__main__":
    main()
