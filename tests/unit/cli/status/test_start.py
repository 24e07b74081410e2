import pytest

from glowplug_agent.api.status import Caches, Kernels, LateCompile, Phase, Stage
from glowplug_cli.status import figures, start
from tests.unit.cli.status.scenes import gpu, report
from tests.unit.monitoring.statuses import from_a_sibling


def shown(*workers, **fields):
    lines = start.lines(report(*workers, **fields))
    return {line.label + "!" * line.is_warning: line.text for line in lines}


def test_an_older_agent_gives_no_line():
    assert shown() == {}


def test_a_hit_gives_its_size_times_and_offer():
    assert shown(caches=from_a_sibling(message="Took them from a.")) == {
        "Caches": "Sibling, 58 MiB, fetched in 0.8 s, vLLM waited 0.3 s, 71 s saved. Took them from a.",
        "Offers": "60 MiB, and 256 KiB learned since it was warm.",
    }


def test_a_miss_says_why_and_is_a_warning_only_if_something_went_wrong():
    first = Caches(source="None", reason="NoDonor", message="Nobody is warm.")
    assert shown(caches=first) == {"Caches": "None (NoDonor). Nobody is warm."}
    slow = Caches(source="Disk", reason="TooSlow", waited_seconds=30, offer_problem="The disk is full.")
    assert shown(caches=slow) == {
        "Caches!": "Disk (TooSlow), vLLM waited 30 s.",
        "Offers!": "The disk is full.",
    }


def test_a_starting_pod_shows_the_stages_behind_it_and_the_one_that_it_is_in():
    ended = [Stage(name="imports", seconds=21), Stage(name="weights", seconds=3)]
    assert shown(phase=Phase.STARTING, stage="weights", startup=ended) == {
        "Start": "imports 21 s, now in weights"
    }
    assert shown(startup=ended) == {"Start": "imports 21 s, weights 3.0 s"}


def test_kernels_are_given_once_if_the_ranks_agree_and_otherwise_by_rank():
    warm = {"kernels": Kernels(loaded=300, recorded=280, dropped=1), "model_compile": "Loaded"}
    assert shown(gpu(**warm), gpu(rank=1, **warm))["Kernels"] == (
        "0 built, 300 loaded. 280 records used. 1 record did not fit. torch.compile's graphs were loaded."
    )
    ranks = gpu(kernels=Kernels(built=9, loaded=5, built_ahead=4)), gpu(rank=1, kernels=Kernels(loaded=14))
    assert shown(*ranks)["Kernels"] == (
        "rank 0: 9 built, 5 loaded (4 of them built ahead). rank 1: 0 built, 14 loaded."
    )


@pytest.mark.parametrize(
    ("count", "origins", "ending"),
    [
        (3, (True, False, False), "(k). Of them, 1 built and 2 loaded from disk."),
        (40, (True, True), "(k). Of the last 2, 2 built and 0 loaded from disk."),
        (1, (None,), "(k)."),
    ],
)
def test_late_builds_are_told_from_late_loads(count, origins, ending):
    late = [LateCompile(name="k", seconds=1, built=built) for built in origins]
    [problem] = figures.problems(report(gpu(late_compile_count=count, late_compiles=late)))
    assert problem.endswith(f"{ending} {figures.LATE_UNSHARED}")


def test_late_compile_is_shown_with_its_compiler():
    names = {"FlashInfer": "quantization", "torch.compile": "torch.compile of rank"}
    late = [LateCompile(name=name, seconds=1, compiler=compiler) for compiler, name in names.items()]
    [problem] = figures.problems(report(gpu(late_compile_count=2, late_compiles=late)))
    assert "(FlashInfer: quantization, torch.compile of rank)." in problem


def test_a_late_compile_is_said_to_reach_new_pods_only_if_the_pod_offers_its_caches():
    def advice(**fields):
        return (
            figures.problems(report(gpu(late_compile_count=1), **fields))[0].partition("cuda:0.")[2].strip()
        )

    assert advice(caches=from_a_sibling()) == figures.LATE_SHARED
    assert advice(caches=from_a_sibling(offer=None)) == figures.LATE_UNSHARED
    assert advice(phase=Phase.OBSERVING) == ""
