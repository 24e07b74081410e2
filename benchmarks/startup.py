"""`make bench-startup`: the time from a pod's creation to Ready, on the test cluster and the pretend GPU.

Every cache starts empty but FlashInfer's build, and one pod starts at a time. Times are printed, and a wrong
count fails the run. Each pod's logs and status are kept in build/bench/startup.

\b
PARTS are all of these unless some are named. Each also runs the parts that it needs.
  stock    a plain Deployment
  volume   the same, with the volume that the first stock pod filled
  first    a first glowplug pod
  second   a second one, from a scale-up
  traffic  five seeds of random traffic to the second pod
  turns    more stock and second pods, in turn, for a ratio that rests on more than one start of each
  before   a first pod with the agent of the last commit that recorded no kernels
  learn    a kernel that compiles late in one pod, and the same request to the next
"""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click

from benchmarks.common import publish
from benchmarks.startup_pods import PODS, SAVED, Json, Pod, StartError, spec_of, started, stock_deployment
from glowplug_agent.api.config import Step
from glowplug_agent.api.status import Offer, Status
from tests.cluster import release
from tests.cluster.workload import resource, until
from tests.rigs.cluster import control
from tests.rigs.engine import LLAMA, PROBE, Engine
from tests.rigs.paths import CACHE, MODELS, REPO, RIGS

BEFORE = "cec6b2f"
# Each part, and those that it needs.
PARTS = {
    "stock": [],
    "volume": ["stock"],
    "first": [],
    "second": ["first"],
    "traffic": ["first", "second"],
    "turns": ["first", "second"],
    "before": [],
    "learn": [],
}
TITLES = {
    "stock": "Stock",
    "volume": "Stock, filled volume",
    "first": "First pod",
    "second": "Second pod",
    "before": f"First pod of {BEFORE}",
}
READY, WARMUP = "Time to Ready (s)", "Warm-up (s)"
# A figure, the two pods whose ratio it is, and the most that the ratio should be.
TARGETS = [
    (READY, "second", "stock", 0.75),
    (READY, "second", "volume", 1.15),
    (WARMUP, "first", "before", 0.6),
]
SEEDS = range(5)
TURNS = 3
SCRAPE_SECONDS = 10
RARE_REQUEST = {"model": "m", "prompt": "Hello", "logprobs": 0, "logprob_token_ids": list(range(1000, 1037))}
MIB = 1 << 20


def image_before() -> Path:
    """The image of BEFORE, built once by that commit's own script."""
    image = CACHE / f"cluster/glowplug-{BEFORE}.tar"
    if not image.exists():
        with tempfile.TemporaryDirectory() as tree:
            files = subprocess.check_output(["git", "archive", BEFORE], cwd=REPO)
            subprocess.run(["tar", "-xC", tree], input=files, check=True)
            Path(tree, ".venv").symlink_to(sys.prefix)
            built = subprocess.check_output([Path(tree, "tests/rigs/cluster/build-image.sh")], text=True)
        Path(shutil.copy(built.strip(), image.with_suffix(".part"))).rename(image)
    return image


def prepare_engine(layers: int) -> Path:
    """Writes the model, and starts and warms vLLM once outside the cluster.

    That builds FlashInfer's sampler, writes Python's bytecode and fills the page cache, so that the pod that
    happens to come first pays for none of them.
    """
    model, script = MODELS / f"llama-{layers}", RIGS / "gpu/make_model.py"
    subprocess.run([RIGS / "gpu/run.sh", "python", script, model, str(layers)], check=True)
    with Engine(SAVED / "prepare", "gpu", LLAMA + PROBE) as engine:
        engine.wait_ready()
    return model


def built_by(status: Status) -> int | None:
    kernels = status.workers[0].kernels
    return None if kernels is None else kernels.built + kernels.built_ahead


def figures_of(status: Status) -> dict[str, str]:
    """The agent's own account of a start."""
    assert status.warmup is not None
    column = {f"vLLM's `{stage.name}` (s)": f"{stage.seconds:.1f}" for stage in status.startup}
    slowest = sorted(status.warmup.steps, key=lambda step: -step.seconds)[:4]
    column[WARMUP] = f"{status.warmup.seconds:.1f}"
    column["Slowest steps (s)"] = ", ".join(f"`{step.name}` {step.seconds:.1f}" for step in slowest)
    column["Warnings and plugin errors"] = str(len(status.warnings + status.plugin_errors))
    if kernels := status.workers[0].kernels:
        column["Kernels built + built ahead, by /status"] = f"{kernels.built} + {kernels.built_ahead}"
        column["Kernels loaded, by /status"] = str(kernels.loaded)
        column["Records used / dropped"] = f"{kernels.recorded} / {kernels.dropped}"
        column["torch.compile"] = status.workers[0].model_compile
    if caches := status.caches:
        column["Caches from"] = caches.source + (f" ({caches.reason})" if caches.reason else "")
        column["Caches at the start (MiB)"] = f"{caches.size_bytes / MIB:.0f}"
        column["Transfer / vLLM's wait (s)"] = f"{caches.fetch_seconds:.1f} / {caches.waited_seconds:.1f}"
        if caches.saved_seconds is not None:
            column["Time saved, by /status (s)"] = f"{caches.saved_seconds:.1f}"
    return column


def offer_of(pod: Pod, unlike: Offer | None = None) -> Offer:
    """Waits until the pod offers its caches, or until its offer is no longer `unlike`."""

    def offered() -> Offer | None:
        caches = pod.status().caches
        if caches is None or (caches.offer_problem and not caches.offer):
            raise StartError(f"{pod.name} offers no caches. {caches.offer_problem if caches else ''}")
        return None if caches.offer == unlike else caches.offer

    offer: Offer = until(offered, f"an offer from {pod.name}")
    return offer


class Run:
    """The pods of one run, in groups that do not depend on each other."""

    def __init__(self, cluster: control.Cluster, model: Path, parts: set[str]) -> None:
        self.cluster, self.model, self.parts = cluster, model, parts
        self.columns: dict[str, dict[str, str]] = {}
        self.turns: dict[str, list[float]] = {"stock": [], "second": []}
        self.findings: list[str] = []
        self.failures: list[str] = []

    def check(self, holds: bool, finding: str) -> None:
        print(f"  {'ok' if holds else 'WRONG'}: {finding}", flush=True)
        (self.findings if holds else self.failures).append(finding)

    @contextlib.contextmanager
    def measured(self, name: str, manifest: Json, *, is_cold: bool) -> Iterator[Pod]:
        with started(self.cluster, name, manifest) as pod:
            status = pod.status() if pod.has_agent else None
            size, built = pod.cache_files()
            column = self.columns[name] = {
                READY: f"{pod.seconds:.1f}",
                "Kernels built, by the cache's files": str(built),
                "Kernels built or loaded, by the probe": str(len(pod.probe()["compiles"])),
                "Caches on disk (MiB)": f"{size / MIB:.0f}",
                **(figures_of(status) if status else {}),
            }
            print(*(f"  {row}: {value}" for row, value in column.items()), sep="\n", flush=True)
            self.check(bool(built) == is_cold, f"{TITLES[name]}: {built} kernels are new in its cache.")
            yield pod

    def clear(self) -> None:
        self.cluster.kubectl("delete", "vllmd,deployments", "--all")
        until(lambda: not self.cluster.read(PODS)["items"], "the pods to go")

    def stock(self) -> None:
        with tempfile.TemporaryDirectory(dir=CACHE) as volume:
            for name in ("stock", "volume"):
                if name in self.parts:
                    manifest = stock_deployment(name, self.model, Path(volume))
                    with self.measured(name, manifest, is_cold=name == "stock"):
                        pass
                    self.clear()

    def first(self) -> None:
        spec = spec_of(self.model)
        with self.measured("first", resource("llama", spec), is_cold=True) as first:
            if "second" in self.parts:
                self.columns["first"]["Offered (MiB)"] = f"{offer_of(first).base.size_bytes / MIB:.0f}"
                self.second(resource("llama", spec | {"replicas": 2}))
            for _ in range(TURNS if "turns" in self.parts else 0):
                self.turn(spec)

    def second(self, scaled: Json) -> None:
        # The operator learns of an offer with its next scrape.
        time.sleep(SCRAPE_SECONDS + 2)
        with self.measured("second", scaled, is_cold=False) as pod:
            status = pod.status()
            source = status.caches and f"{status.caches.source}. {status.caches.message}".strip()
            self.check(str(source).startswith("Sibling"), f"Second pod: its caches' source is {source}")
            self.check(built_by(status) == 0, f"Second pod: /status counts {built_by(status)} builds.")
            for seed in SEEDS if "traffic" in self.parts else ():
                counts = pod.count(partial(pod.fuzz, seed))
                self.check(not (counts.kernels or counts.allocations), f"Second pod, seed {seed}: {counts}.")

    def turn(self, spec: Json) -> None:
        """Times a stock pod and then a second pod, each beside one idle glowplug pod."""

        def timed(name: str, manifest: Json) -> None:
            until(lambda: len(self.cluster.read(PODS)["items"]) == 1, "one pod to be left")
            with started(self.cluster, f"{name}-{len(self.turns[name]) + 1}", manifest) as pod:
                self.turns[name].append(pod.seconds)
                print(f"  {READY}: {pod.seconds:.1f}", flush=True)

        self.cluster.apply(resource("llama", spec))
        with tempfile.TemporaryDirectory(dir=CACHE) as volume:
            timed("stock", stock_deployment("stock", self.model, Path(volume)))
            self.cluster.kubectl("delete", "deployment", "stock", "--cascade=foreground")
        timed("second", resource("llama", spec | {"replicas": 2}))

    def before(self) -> None:
        spec = spec_of(self.model)
        agent = {"name": "glowplug", "image": f"{control.REPOSITORY}:{BEFORE}"}
        spec["podTemplate"]["spec"]["initContainers"] = [agent]
        with self.measured("before", resource("before", spec), is_cold=True):
            pass

    def learn(self) -> None:
        spec = spec_of(self.model) | {"warmup": {"skip": [Step.LOGPROB_TOKEN_IDS]}}

        def ask(pod: Pod) -> None:
            self.cluster.http(f"{pod.url}/v1/completions", RARE_REQUEST)

        with started(self.cluster, "learn-first", resource("learn", spec)) as first:
            offer_of(first)
            # A new offer may follow the first one, and must not pass for the late kernel's.
            time.sleep(SCRAPE_SECONDS)
            offer = offer_of(first)
            counts = first.count(partial(ask, first))
            self.check(bool(counts.kernels), f"A rare request to a pod that skipped its step: {counts}.")
            offer_of(first, unlike=offer)
            time.sleep(SCRAPE_SECONDS + 2)
            with started(self.cluster, "learn-next", resource("learn", spec | {"replicas": 2})) as second:
                counts = second.count(partial(ask, second))
                self.check(not counts.kernels, f"The same request to the next pod: {counts}.")

    def measure(self) -> None:
        groups: list[Callable[[], None]] = [self.stock, self.first, self.before, self.learn]
        for group in groups:
            if group.__name__ in self.parts:
                try:
                    group()
                # `until` asserts when it gives up.
                except (StartError, control.CommandError, AssertionError) as error:
                    self.check(False, f"`{group.__name__}` did not finish: {error}")
                self.clear()

    def report(self, title: str) -> None:
        publish("startup", title, {TITLES[name]: column for name, column in self.columns.items()})
        print()
        for row, one, other, most in TARGETS:
            if {one, other} <= self.columns.keys():
                ratio = float(self.columns[one][row]) / float(self.columns[other][row])
                verdict = f"{'within' if ratio <= most else 'OVER'} the target of {most}"
                print(f"{row}, {TITLES[one]} / {TITLES[other]}: {ratio:.2f}, {verdict}")
        for stock, second in zip(*self.turns.values(), strict=False):
            print(f"In turn: stock {stock:.1f} s, second pod {second:.1f} s, ratio {second / stock:.2f}")
        print("", *self.findings, sep="\n", flush=True)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)), metavar="[PARTS]...")
@click.option("--layers", type=int, default=32, show_default=True)
def main(parts: tuple[str, ...], layers: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    chosen = {each for part in parts or PARTS for each in (part, *PARTS[part])}
    cluster = control.Cluster("test")
    print("Starting vLLM once outside the cluster, and building the images", flush=True)
    cluster.install()
    run = Run(cluster, prepare_engine(layers), chosen)
    # First, since both builds write the same file.
    old_image = image_before() if "before" in chosen else None
    image = cluster.build_image()
    with cluster.owned():
        cluster.up()
        if old_image:
            cluster.import_image(old_image, BEFORE)
        cluster.import_image(image)
        cluster.give_gpus(2)
        cluster.helm_install("--set", f"scrapeIntervalSeconds={SCRAPE_SECONDS}")
        try:
            run.measure()
        finally:
            run.report(f"Pretend GPU, {layers} layers")
        (SAVED / "operator.log").write_text(release.log(cluster))
    if run.failures:
        sys.exit("\n".join(["These are wrong:", *run.failures]))


if __name__ == "__main__":
    main()
