"""The dashboard's row about whole resources: their Ready pods, stalls and rollbacks."""

from monitoring.labels import RESOURCE
from monitoring.panels import Query, graph, states
from monitoring.resource_queries import DESIRED, READY, ROLLBACKS, ROLLED_BACK, STALLED
from monitoring.rows import RESOURCES, Panels


def _chosen(metric: str) -> str:
    """One series for each resource, whichever replica of the operator leads."""
    return f"max by ({RESOURCE}) ({metric}{{{RESOURCES}}})"


def panels() -> Panels:
    yield graph(
        "Ready pods against desired",
        "Each VLLMDeployment's Ready pods, with a group as one. Its spec.replicas is dashed.",
        "short",
        (9, 6),
        Query("{{deployment}}", _chosen(READY)),
        Query("{{deployment}} desired", _chosen(DESIRED), "text", dashed=True),
    ).decimals(0)
    # `or` takes the first that holds.
    state = (
        f"3 * ({_chosen(STALLED)} == 1) or 4 * ({_chosen(ROLLED_BACK)} == 1) "
        f"or 1 + ({_chosen(READY)} < bool {_chosen(DESIRED)})"
    )
    yield states(
        "State",
        "Whether each VLLMDeployment is short of pods, stalled (as in a held-up rollback) or rolled back.",
        (9, 6),
        Query("{{deployment}}", state),
        {
            1: ("All Ready", "green"),
            2: ("Short of pods", "yellow"),
            3: ("Stalled", "red"),
            4: ("Rolled back", "orange"),
        },
    )
    rollbacks = f"sum by ({RESOURCE}, cause) ({ROLLBACKS}{{{RESOURCES}}})"
    yield (
        graph(
            "Rollbacks so far",
            "Rollbacks by their cause, since the operator's leader took over.",
            "short",
            (6, 6),
            Query("{{deployment}} {{cause}}", rollbacks),
        )
        .decimals(0)
        .no_value("None")
    )
