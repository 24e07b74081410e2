"""`make bench-rollback`: how soon all pods serve again after a bad release, under streaming traffic."""

import sys
import time

import click

from benchmarks.common import publish
from tests.cluster import bad_releases, release
from tests.cluster.census import Census
from tests.cluster.conftest import NAMESPACE
from tests.cluster.workload import Workload, until
from tests.rigs.cluster import control

# On top of one pod's start.
LIMIT_SECONDS = 60
ROOMS = {"a spare GPU": 3, "no spare GPU": 2}


def one_start(workload: Workload) -> float:
    """The baseline: the time that a second pod takes to serve, with nothing wrong."""
    workload.apply(replicas=1)
    until(workload.endpoints, "the first pod")
    began = time.monotonic()
    workload.apply(replicas=2)
    until(lambda: len(workload.endpoints()) == 2, "the second pod", pause=0.2)
    return time.monotonic() - began


def measure(cluster: control.Cluster, census: Census, fault: str, gpus: int) -> tuple[str, bool]:
    """Returns the table's cell, and whether every promise held."""
    name, (edit, cause) = f"{fault}-{gpus}", bad_releases.BAD[fault]
    workload = Workload(cluster, name, bad_releases.sound_spec(cluster, name, gpus))
    start = one_start(workload)
    seen = bad_releases.release(workload, edit)
    fewest = census.fewest_ready(workload)
    workload.delete()
    until(lambda: not workload.leftovers(), "the pods to go")
    cell = (
        f"{seen.seconds:.0f} s (a start: {start:.0f} s), {seen.rollback['cause']}, fewest pods {fewest}, "
        f"{len(seen.lost)} of {seen.finished + len(seen.lost)} streams lost, "
        f"{len(seen.strangers)} bad pods reached"
    )
    print(name, cell, seen.rollback["message"], *seen.lost, sep="\n  ", flush=True)
    is_harmless = not (seen.lost or seen.strangers) and fewest == seen.kept == gpus - 1
    return cell, is_harmless and seen.rollback["cause"] == cause and seen.seconds <= LIMIT_SECONDS + start


@click.command(help=__doc__)
@click.argument("faults", nargs=-1, type=click.Choice(list(bad_releases.BAD)))
def main(faults: tuple[str, ...]) -> None:
    cluster = control.Cluster("test")
    cluster.install()
    image = cluster.build_image()
    with cluster.owned():
        cluster.up(image)
        cluster.apply(NAMESPACE)
        # The chart's own scrape interval, which the tests shorten.
        with release.installed(cluster, "--wait"), Census(cluster) as census:
            results = {
                room: {fault: measure(cluster, census, fault, gpus) for fault in faults or bad_releases.BAD}
                for room, gpus in ROOMS.items()
            }
    cells = {room: {fault: cell for fault, (cell, _) in each.items()} for room, each in results.items()}
    publish("rollback", "From the edit until all pods serve the earlier version", cells)
    if missed := [
        f"{fault} with {room}" for room in ROOMS for fault, (_, held) in results[room].items() if not held
    ]:
        sys.exit(f"A promise was broken by: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
