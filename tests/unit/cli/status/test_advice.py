import pytest

from glowplug_agent.api.status import Growth, Trend
from glowplug_cli.status.advice import suggestions
from tests.unit.cli.status.scenes import GIB, gpu, report

KV = "--kv-cache-memory-bytes"
CRAMPED = {"kv": 61.5, "cached": 1}
CUT_SHORT = {"outcome": "Warning", "detail": "In any words.", "short_of_memory": True}
NO_ROOM = {"problem": "In any words.", "short_of_memory": True}
LEAK = Trend(live=Growth(steady_bytes=GIB))

CLEAR = {
    # 63 GiB is not weights, graphs or context. A step needs 1.925 GiB, and 1.5 GiB stays free.
    "half the GPU unused": (report(gpu(kv=20)), f"Wasted {KV}=60928M"),
    "the fuller rank decides": (report(gpu(kv=20), gpu(kv=20, outside=2.5, rank=1)), f"Wasted {KV}=58G"),
    "a batch that did not fill is scaled up": (report(gpu(kv=1, largest_batch=256)), f"Wasted {KV}=55040M"),
    "no room for the arena": (report(gpu(**CRAMPED, **NO_ROOM)), f"Tight {KV}=60928M"),
    "ran out under traffic": (report(gpu(**CRAMPED, counts={"retries": 3})), f"Tight {KV}=60928M"),
    "the full batch was cut": (report(gpu(**CRAMPED, largest_batch=512), **CUT_SHORT), f"Tight {KV}=58880M"),
    "the KV cache has too little to give": (
        report(gpu(kv=2, outside=60.5, cached=1, largest_batch=512), **CUT_SHORT),
        "Tight --max-num-seqs=512",
    ),
    "near the container's limit": (report(gpu(host=15)), "Tight resources.limits.memory=19Gi"),
}
UNCLEAR = {
    "sized by measurement": report(),
    "the older default of 0.9": report(gpu(kv=52.75)),
    "another process on the GPU": report(gpu(kv=10, outside=20)),
    "no full batch": report(gpu(kv=20), outcome="Skipped"),
    "a leak": report(gpu(**CRAMPED, counts={"retries": 3}, trend=LEAK)),
    "retries with room to spare": report(gpu(counts={"retries": 3})),
    "a pinned arena": report(gpu(**CRAMPED, problem="A live tensor splits the arena.")),
    "no KV cache": report(gpu(kv=0)),
    "an older agent": report(gpu(kv=20, memory=None, limit_bytes=None)),
    "a silent worker": report(gpu(kv=20, age_seconds=60)),
    "one rank is not measured": report(gpu(kv=20), gpu(kv=20, rank=1, memory=None)),
    "not ready": report(gpu(kv=20), ready=False),
    "host memory with room": report(gpu(host=12)),
}


@pytest.mark.parametrize(("given", "wanted"), CLEAR.values(), ids=CLEAR)
def test_a_clear_case_gets_a_setting_and_its_value(given, wanted):
    [found] = suggestions(given)
    assert f"{found.reason} {found.setting}={found.value}" == wanted
    assert found.setting in found.message
    assert found.value in found.message


@pytest.mark.parametrize("given", UNCLEAR.values(), ids=UNCLEAR)
def test_an_unclear_case_gets_nothing(given):
    assert suggestions(given) == []
