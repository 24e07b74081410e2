"""What `glowplug status` suggests, tried on the pretend GPU."""

import pytest

from glowplug_cli.status.advice import suggestions
from glowplug_cli.status.reader import parse_report
from tests.rigs.engine import LLAMA, Engine

pytestmark = [pytest.mark.usefixtures("gpu_rig"), pytest.mark.slow]


def warmed(folder, *flags):
    skip = {"skip": ["logprob-token-ids", "sampler-kernels"]}
    with Engine(folder, "gpu", [*LLAMA, "--enforce-eager", *flags], warmup=skip) as engine:
        engine.wait_ready()
        text = engine.wait(
            lambda: '"memory":null' not in (text := engine.agent_get("/status")[1]) and text, "the split"
        )
    (folder / "status.json").write_text(text)
    return parse_report(text.encode())


@pytest.mark.parametrize(
    ("flag", "reason"), [("--gpu-memory-utilization=0.5", "Wasted"), ("--kv-cache-memory-bytes=73G", "Tight")]
)
def test_suggested_flag_gives_a_full_warm_up_and_nothing_more_to_suggest(tmp_path, flag, reason):
    [suggestion] = suggestions(warmed(tmp_path / "before", flag))
    print(suggestion.message)
    assert suggestion.reason == reason
    after = warmed(tmp_path / "after", flag, f"{suggestion.setting}={suggestion.value}")
    assert (after.warnings, suggestions(after)) == ([], [])
    assert after.workers[0].largest_batch == 1024
    assert after.workers[0].memory.free_bytes < 4 << 30
