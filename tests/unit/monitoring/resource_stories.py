"""What may happen to a resource, and which alerts fire meanwhile.

A story is a list of steps: the minutes, the state, and then every alert that fires at the end of the step.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class State:
    ready: int = 2
    desired: int = 2
    stalled: bool = False
    rolled_back: bool = False
    # The causes of the rollbacks that this leader has begun.
    rollbacks: tuple[str, ...] = ()
    # The operator's pod that leads. With None, nothing answers.
    leader: str | None = "one"
    # False once the resource is deleted, and before a new leader has reconciled it.
    exported: bool = True
    # The phase of each agent that the story needs, and whether it is ready.
    agents: tuple[tuple[str, bool], ...] = ()

    def but(self, **changes):
        return replace(self, **changes)


FULL, SHORT, DOWN = State(), State(ready=1), State(ready=0)
STALLED, LOST = FULL.but(stalled=True), SHORT.but(stalled=True)
GAP, UNEXPORTED = State(leader=None), State(exported=False)
UNDONE = FULL.but(rolled_back=True, rollbacks=("Crashing",))
BY_HAND = UNDONE.but(rollbacks=("Requested",))
FIXED = FULL.but(rollbacks=UNDONE.rollbacks)
ASLEEP, WARMING = ("Asleep", False), ("Warming", False)
FAILED, SERVES_ANYWAY = ("Failed", False), ("Failed", True)

STORIES = {
    "NotServing": {
        "fires alone, for as long as it lasts": [
            (1, FULL),
            (1.25, DOWN, "NotServing"),
            (16, DOWN.but(stalled=True), "NotServing"),
            (0.25, SHORT),
        ],
        "fires if the pods went between two leaders": [
            (1, FULL),
            (1, GAP),
            (1.25, DOWN.but(leader="two"), "NotServing"),
        ],
        "fires if the only pod that was awake has gone": [
            (1, SHORT.but(agents=(ASLEEP,))),
            (1.25, DOWN.but(agents=(ASLEEP,)), "NotServing"),
        ],
        "fires for a pod that is lost soon after its wake": [
            (0.5, DOWN.but(desired=1, agents=(ASLEEP,))),
            (0.5, SHORT.but(desired=1)),
            (1.25, DOWN.but(desired=1), "NotServing"),
        ],
        "not for a wake": [
            (1, SHORT.but(desired=1)),
            (2, DOWN.but(desired=1, agents=(ASLEEP,))),
            (1.5, DOWN.but(desired=1, agents=(WARMING,))),
        ],
        "not for a moment": [(1, FULL), (1, DOWN), (1, FULL)],
        "not for a scale to zero and back": [(1, FULL), (2, DOWN.but(desired=0)), (2, DOWN), (6, DOWN)],
    },
    "CapacityLost": {
        "fires alone, until the pods are back": [
            (1, FULL),
            (3, LOST),
            (0.25, LOST, "CapacityLost"),
            (13, LOST, "CapacityLost"),
            (3, SHORT, "CapacityLost"),
            (0.25, FULL),
        ],
        "fires for a first start": [(3.25, DOWN.but(stalled=True), "CapacityLost")],
        "fires for a stall that comes and goes": [(1, LOST), (0.75, SHORT), (1.5, LOST, "CapacityLost")],
        "fires on time and stays on through changes of the leader": [
            (1, LOST),
            (1, GAP),
            (0.25, UNEXPORTED.but(leader="two")),
            (1, LOST.but(leader="two"), "CapacityLost"),
            (3, GAP, "CapacityLost"),
            (0.25, LOST.but(leader="three"), "CapacityLost"),
            (0.25, FULL.but(leader="three")),
        ],
        "fires on through a restart of the operator's container": [
            (4, LOST, "CapacityLost"),
            (0.25, GAP, "CapacityLost"),
            (0.25, UNEXPORTED, "CapacityLost"),
            (0.25, LOST, "CapacityLost"),
        ],
        "fires until the operator's own alert has taken over": [
            (4, LOST, "CapacityLost"),
            (6, GAP, "CapacityLost", "OperatorDown"),
            (5, GAP, "OperatorDown"),
        ],
        "fires on time for a resource that was rolled back long ago": [
            (1.25, UNDONE, "RolledBack"),
            (3, UNDONE.but(ready=1, stalled=True), "RolledBack"),
            (0.25, UNDONE.but(ready=1, stalled=True), "RolledBack", "CapacityLost"),
        ],
        "not for a stall that is soon fixed": [(1.5, LOST), (2, SHORT), (2, SHORT)],
        "not once the resource is deleted": [(4, LOST, "CapacityLost"), (0.25, UNEXPORTED)],
        "not for a slow scale-up after a rollback": [
            (0.25, UNDONE),
            (14, UNDONE.but(desired=3), "RolledBack"),
        ],
    },
    "Stalled": {
        "fires on through a change of the leader": [
            (5, STALLED),
            (0.25, STALLED, "Stalled"),
            (2, GAP, "Stalled"),
            (0.25, STALLED.but(leader="two"), "Stalled"),
            (1.25, FULL.but(leader="two")),
        ],
        "fires on time for a rollback by hand that is held up": [
            (1, FULL),
            (5, BY_HAND.but(stalled=True)),
            (0.25, BY_HAND.but(stalled=True), "Stalled"),
        ],
        "fires alone if the missing pod is asleep": [(16, LOST.but(agents=(ASLEEP,)), "Stalled")],
        "fires beside a pod that serves unwarmed": [
            (6, STALLED.but(agents=(SERVES_ANYWAY,)), "Stalled", "WarmupFailed")
        ],
        "not for a failed warm-up that has its own alert": [
            (6, STALLED.but(agents=(FAILED,)), "WarmupFailed")
        ],
        "not for a stall that is soon fixed": [(3.5, STALLED), (2, FULL)],
    },
    "ShortOfPods": {
        "fires on time through a change of the leader": [
            (1, FULL),
            (7, SHORT),
            (1, GAP),
            (7, SHORT.but(leader="two")),
            (0.25, SHORT.but(leader="two"), "ShortOfPods"),
        ],
        "fires alone for a slow first start": [(14, DOWN), (2, DOWN, "ShortOfPods")],
        "fires alone for a long sleep": [
            (1, FULL),
            (3, DOWN.but(agents=(ASLEEP, ASLEEP))),
            (13, DOWN.but(agents=(ASLEEP, ASLEEP)), "ShortOfPods"),
        ],
        "not for a rollout that replaces first": [(1, FULL), (8, SHORT), (0.25, FULL), (8, SHORT)],
        "not for a surplus": [(16, FULL.but(ready=3))],
    },
    "RolledBack": {
        "fires alone though the pod takes ten minutes, until the spec changes": [
            (1, FULL),
            (0.5, LOST.but(agents=(FAILED,))),
            (1.25, UNDONE.but(ready=1), "RolledBack"),
            (2, UNDONE.but(ready=1), "RolledBack"),
            (6.75, UNDONE.but(ready=1), "RolledBack"),
            (6, UNDONE, "RolledBack"),
            (1, GAP, "RolledBack"),
            (0.25, UNDONE.but(leader="two", rollbacks=()), "RolledBack"),
            (0.25, FULL.but(leader="two")),
        ],
        "fires for a while after each one that no scrape saw": [
            (1, FULL),
            (1.25, FIXED, "RolledBack"),
            (15, FIXED),
            (1.25, FIXED.but(rollbacks=("Crashing", "Crashing")), "RolledBack"),
            (2, FULL.but(leader="two"), "RolledBack"),
        ],
        "fires an hour after one by hand": [
            (1, FULL),
            (2, BY_HAND),
            (57, BY_HAND.but(leader="two", rollbacks=())),
            (2.5, BY_HAND.but(leader="two", rollbacks=()), "RolledBack"),
        ],
        "fires on for a failure that follows one by hand": [
            (1, FULL),
            (2, BY_HAND),
            (17, UNDONE.but(rollbacks=("Requested", "Crashing")), "RolledBack"),
        ],
        "not for one by hand that is soon fixed": [
            (1, FULL),
            (2, BY_HAND),
            (2, FULL.but(rollbacks=("Requested",))),
        ],
        "not for one before the first scrape": [(2, FIXED)],
    },
}
