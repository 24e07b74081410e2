from prometheus_client.parser import text_string_to_metric_families

from glowplug_agent.api.status import Caches, LateCompile, Stage, StepReport, WarmupReport
from glowplug_agent.server.metrics import PER_POD, PER_WORKER, exposition
from tests.unit.monitoring.statuses import GIB, MIB, cold, from_a_sibling, warm, with_every_metric


def samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


async def scrape(pod):
    return {(s.name, s.labels.get("rank")): s.value for s in samples((await pod.get("/metrics"))[1])}


def series(status, name):
    """By the values of their labels, in the order of the labels' names."""
    found = (each for each in samples(exposition(status).decode()) if each.name == f"glowplug_{name}")
    return {"/".join(value for _, value in sorted(each.labels.items())): each.value for each in found}


async def test_public_metrics_are_exported_for_each_rank(pod):
    pod.new_engine(ranks=2)
    await pod.warm()
    pod.engine.workers[1]["sample"]["allocator"] |= {"reserved_bytes": 1500 * MIB, "retries": 2}
    pod.engine.workers[1] |= {"compiles": 1, "recent_compiles": [{"number": 1, "name": "k()", "seconds": 1}]}
    await pod.agent.members.refresh()
    metrics = await scrape(pod)
    assert metrics["glowplug_warm", None] == 1
    assert {
        name.removeprefix("glowplug_"): value for (name, rank), value in metrics.items() if rank == "1"
    }.items() >= {
        "allocator_reserved_bytes": 1500 * MIB,
        "allocator_allocated_bytes": 900 * MIB,
        "allocator_baseline_reserved_bytes": 1000 * MIB,
        "allocator_arena_bytes": 110 * MIB,
        "allocator_device_allocs_total": 0,
        "allocator_device_frees_total": 0,
        "allocator_retries_total": 2,
        "allocator_ooms_total": 0,
        "device_used_bytes": 2000 * MIB,
        "device_total_bytes": 8000 * MIB,
        "host_rss_bytes": 500 * MIB,
        "late_compiles_total": 1,
    }.items()
    assert metrics["glowplug_allocator_retries_total", "0"] == 0


async def test_what_the_cpu_cannot_measure_is_absent(pod):
    worker = pod.new_engine().workers[0]
    worker |= {"device": "cpu", "graphs": "Off", "room_bytes": None, "sample": {"host_rss_bytes": 7}}
    status = await pod.warm()
    names = {name.removeprefix("glowplug_") for name, _ in await scrape(pod)}
    assert names >= {"warm", "host_rss_bytes", "late_compiles_total"}
    sizes = {name for name in names if name.endswith("_bytes") and not name.startswith("cache_")}
    assert sizes | {name for name in names if "allocator" in name} == {"host_rss_bytes"}
    assert status.warmup.steps[-3].detail == "There is no CUDA allocator on this device."


def test_a_full_status_gives_every_metric():
    found = {each.name for each in samples(exposition(with_every_metric()).decode())}
    assert found == {f"glowplug_{family.name}" for family in [*PER_POD, *PER_WORKER]}


def test_a_pod_that_is_starting_has_one_phase_no_times_and_its_counters_at_zero():
    status = cold("Starting")
    assert {phase for phase, value in series(status, "phase").items() if value} == {"Starting"}
    assert series(status, "phase")["Warm"] == 0
    assert series(status, "repairs_total")["Rewarm/Succeeded"] == 0
    assert series(status, "hangs_total") == {"": 0}
    assert b"_seconds" not in exposition(status)


def test_a_silent_worker_leaves_only_its_age():
    status = warm(age_seconds=10, sample__host__used_bytes=9 * GIB)
    assert [each.name for each in samples(exposition(status).decode()) if each.labels.get("rank") == "1"] == [
        "glowplug_worker_report_age_seconds"
    ]
    assert series(status, "host_used_bytes") == {"": 4 * GIB}


def test_parts_floors_and_repairs_are_labelled():
    status = warm(memory__kv_cache_bytes=7, trend__live__risen_bytes=5, trend__outside=None)
    status.orders_ended = {"Restart/Failed": 2}
    assert series(status, "device_memory_bytes")["0/kv_cache/1"] == 7
    rises = {key: value for key, value in series(status, "floor_rise_bytes").items() if key.endswith("/1")}
    assert rises == {"0/live/1": 5, "0/host/1": 0}
    assert series(status, "repairs_total")["Restart/Failed"] == 2


def test_a_step_that_has_not_run_has_no_time():
    outcomes = ("Passed", "Failed", "Skipped", "Running", "Pending")
    steps = [StepReport(name=outcome, outcome=outcome, seconds=2) for outcome in outcomes]
    assert series(warm(warmup=WarmupReport(steps=steps)), "warmup_step_duration_seconds") == {
        "Passed": 2,
        "Failed": 2,
    }


def test_the_engines_words_stay_text_and_are_bounded():
    name = '"} 1\nforged{a="' + "x" * 1000
    assert series(warm(startup=[Stage(name=name, seconds=1)]), "startup_stage_duration_seconds") == {
        name[:63]: 1
    }


def test_a_hit_gives_its_source_size_and_times_and_the_offer():
    status = warm()
    assert series(status, "cache_info") == {"/Sibling": 1}
    names = ("size_bytes", "fetch_duration_seconds", "wait_duration_seconds", "saved_seconds")
    assert [series(status, f"cache_{name}")[""] for name in names] == [58 * MIB, 0.8, 0.3, 71]
    assert series(status, "cache_offered_bytes") == {"base": 60 * MIB, "learned": MIB // 4}
    assert series(status, "cache_offer_failed") == {"": 0}


def test_a_miss_gives_its_reason_and_no_saving():
    status = warm(caches=Caches(source="None", reason="TooSlow", waited_seconds=30, offer_problem="Full."))
    assert series(status, "cache_info") == {"TooSlow/None": 1}
    assert series(status, "cache_wait_duration_seconds") == {"": 30}
    assert series(status, "cache_offer_failed") == {"": 1}
    assert series(status, "cache_saved_seconds") == series(status, "cache_offered_bytes") == {}


def test_a_starting_pod_gives_its_stage_and_no_figures_of_a_transfer_that_has_not_ended():
    status = cold("Starting", stage="caches", caches=Caches())
    assert series(status, "startup_stage") == {"caches": 1}
    assert series(status, "cache_info") == {"/Pending": 1}
    assert series(status, "cache_size_bytes") == series(warm(), "startup_stage") == {}


def test_an_unknown_stage_source_or_reason_makes_no_new_series():
    status = warm(stage="x", caches=from_a_sibling(source="y", reason="z"))
    assert series(status, "startup_stage") == {"Other": 1}
    assert series(status, "cache_info") == {"Other/Other": 1}


def test_kernels_that_were_built_are_counted_apart_from_those_that_were_loaded():
    late = [LateCompile(name="k", seconds=1, built=built) for built in (True, False, False, None, None, None)]
    status = warm(late_compiles=late)
    status.workers[0].kernels, status.workers[0].model_compile = None, ""
    assert series(status, "kernels_total") == {"0/built/1": 1, "0/loaded/1": 300}
    assert series(status, "kernels_built_ahead_total") == {"0/1": 2}
    assert series(status, "kernel_records_total") == {"0/1/used": 280, "0/1/dropped": 3}
    assert series(status, "model_compile") == {"0/built/1": 0, "0/loaded/1": 1}
    recent = series(status, "recent_late_compiles")
    assert [recent[f"0/{origin}/1"] for origin in ("built", "loaded", "unknown")] == [1, 2, 3]
