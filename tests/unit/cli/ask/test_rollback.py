"""`glowplug rollback` against a script of the statuses that the operator writes."""

import pytest

from glowplug_cli.ask import follow
from glowplug_operator.api import names
from tests.unit.cli.status.scenes import ROLLBACK, condition

ROLLING = {"templateHash": "good", "room": 2, "replacingFirst": False}


def state(reason, message="", *, stalled=False, serving=2, **fields):
    ready = condition("Ready", str(reason == "Warm"), reason, message)
    conditions = [ready, condition("Stalled", str(stalled), reason, message)]
    return {"conditions": conditions, "readyReplicas": serving, "releases": [], **fields}


def play(api, line, *states, problem=""):
    """Runs the command, which sees one state at each read."""
    world, api.has_operator = api.start(), False

    def write(status):
        answer = {"text": api.patches[-1], "problem": problem}
        world.objects[names.KIND]["status"] = status | {"rollbackRequest": answer}

    # The first read still has the state from before the request, which must not count.
    api.after = {at: lambda each=each: write(each) for at, each in enumerate(states, 2)}
    result = api.run(f"{line} --timeout 20")
    assert api.reads == len(states) + 1, result.output
    return result


def test_a_rollback_is_followed_until_only_the_earlier_version_serves_at_full_capacity(api):
    back = {"stalled": True, "rollback": ROLLBACK}
    result = play(
        api,
        "rollback m",
        state("RollingBack", rollback=ROLLBACK),
        state("RolledBack", rollout=ROLLING, **back),
        state("RolledBack", serving=1, **back),
        state("RolledBack", **back),
    )
    assert (result.exit_code, api.patches[0].partition("@")[0]) == (0, "Rollback")
    assert result.stdout.count("from template bad to good") == result.stdout.count("1 of 2 wanted") == 1
    for words in ("spec is unchanged", "apply the previous spec", "`glowplug rollback m -n ns --retry`"):
        assert words in result.stdout.splitlines()[-1]


@pytest.mark.parametrize("line", ["rollback m", "rollback m --retry"])
def test_a_refusal_is_the_error(api, line):
    result = play(api, line, state("Warm"), problem="spec.paused is true.")
    assert (result.exit_code, result.stderr) == (
        1,
        "Error: The operator refused the request. spec.paused is true.\n",
    )


def test_a_rollback_that_is_held_up_fails_with_the_reason(api):
    held = state(
        "RolledBack", "Held up.", stalled=True, serving=1, rollback=ROLLBACK | {"heldBy": "Crashing"}
    )
    result = play(api, "rollback m", state("RollingBack", rollback=ROLLBACK), held)
    assert (result.exit_code, result.stderr) == (1, "Error: Held up.\n")


def test_a_rollback_that_the_operator_gives_up_fails(api):
    result = play(api, "rollback m", state("RollingBack", rollback=ROLLBACK), state("Warm"))
    assert (result.exit_code, "`kubectl events --for vllmd/m -n ns`" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("end", "code", "words"),
    [
        (state("Warm", "2 of 2 pods are serving."), 0, "Rolled out the spec of ns/m. 2 of 2"),
        (
            state("RollingBack", rollback=ROLLBACK),
            1,
            "rolled back again (WarmupFailed). It answered wrongly.",
        ),
        (
            state("Crashing", "Bad flag.", stalled=True),
            1,
            "Bad flag. To go back, run `glowplug rollback m -n ns`.",
        ),
    ],
)
def test_a_retry_succeeds_only_if_the_rollout_does(api, end, code, words):
    result = play(api, "rollback m --retry", state("Retrying"), state("Starting", "It loads."), end)
    assert (result.exit_code, api.patches[0].partition("@")[0]) == (code, "Retry")
    assert "Starting. It loads." in result.stdout
    assert words in result.output


def test_an_operator_from_before_rollbacks_is_left_no_request_that_its_successor_would_carry_out(api):
    del api.start().objects[names.KIND]["status"]["releases"]
    result = api.run("rollback m")
    assert (result.exit_code, "older than rollbacks" in result.stderr, api.patches) == (1, True, [])


def test_an_unanswered_request_names_the_fault_in_the_spec_and_how_to_withdraw(api, monkeypatch):
    monkeypatch.setattr(follow, "ANSWER_SECONDS", 0)
    api.start().objects[names.KIND]["status"] = state("InvalidSpec", "spec.gpus is wrong.", stalled=True)
    api.has_operator = False
    error = api.run("rollback m").stderr
    assert "until the spec can be applied. spec.gpus is wrong." in error
    assert "`kubectl annotate vllmd/m -n ns glowplug.dev/rollback-`" in error
