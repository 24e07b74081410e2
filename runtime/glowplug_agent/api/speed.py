"""The figures of the speed probe, and how two versions' figures are compared."""

from collections.abc import Mapping

from pydantic import Field

from glowplug_agent.api.model import Model

# The most GPU models whose figures are kept for one version.
MAX_DEVICES = 8


class Timing(Model):
    """One part of the speed probe. Two timings are of the same work if their names and sizes are equal."""

    name: str = Field(description="`prefill`, `decode` or `batch`.")
    size: int = Field(description="The prompt's tokens, the answer's tokens, or the batch's sequences.")
    seconds: float = Field(description="The time of its fastest run.")


class Speed(Model):
    device: str = Field(description="The model of the GPU, or of the CPU. Empty if it is not known.")
    timings: list[Timing] = Field(default_factory=list, description="The parts of the probe.")


class SpeedReport(Speed):
    """A pod's own figures, and how they compare with the serving version's."""

    # By the part's name, how much longer it took, in percent. It is negative for a part that is faster.
    slowdowns: dict[str, float] = Field(default_factory=dict)
    # The comparison as a sentence, or why there is none. Empty if no other version serves.
    comparison: str = ""
    # True while `rollout.maxSlowdownPercent` keeps the pod unready.
    too_slow: bool = False


class Gate(Model):
    """What a pod of a new version is compared with."""

    # The serving version's figures, for each GPU model.
    speeds: list[Speed] = Field(default_factory=list, max_length=MAX_DEVICES)
    # None if the comparison is only shown.
    max_slowdown_percent: int | None = None
    # The GPU models on which a pod of the new version serves already. The limit no longer holds for them.
    passed: list[str] = Field(default_factory=list, max_length=MAX_DEVICES)


def seconds_for(speed: Speed, name: str, size: int) -> float | None:
    """Returns what that work takes by these figures, or None if they do not tell.

    A batch is as large as the engine allows. So batches of any size compare by their sequences per second,
    and a version that takes far fewer at once is slower.
    """
    for each in speed.timings:
        if each.name == name and each.seconds > 0 and min(each.size, size) > 0:
            return each.seconds * size / each.size if each.size == size or name.endswith("batch") else None
    return None


def slowdowns(own: Speed, serving: Speed) -> dict[str, float]:
    """Returns how much longer each part took, in percent, for the parts that can be compared."""
    if not own.device or own.device != serving.device:
        return {}
    return {
        each.name: round(100 * (each.seconds / theirs - 1), 1)
        for each in own.timings
        if (theirs := seconds_for(serving, each.name, each.size))
    }


def describe(percents: Mapping[str, float]) -> str:
    """Returns a comparison in words, such as "prefill 3% slower, decode 12% faster"."""
    return ", ".join(
        f"{name} {abs(percent):.0f}% {'faster' if percent < 0 else 'slower'}"
        for name, percent in percents.items()
    )
