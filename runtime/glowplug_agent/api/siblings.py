"""What the operator tells a pod about its siblings. It is a pod annotation, read through the downward API."""

from pydantic import Field, IPvAnyAddress

from glowplug_agent.api.speed import Gate
from glowplug_agent.api.status import Model, Offer

# The most siblings that one annotation names.
MAX_DONORS = 64


class Donor(Model):
    """A sibling that offers its compile caches. `key` is what its agent demands of whoever fetches them."""

    pod: str = Field(max_length=253)
    address: IPvAnyAddress
    key: str = Field(pattern=r"^[A-Za-z0-9_-]{1,128}$", repr=False)
    offer: Offer


class Siblings(Model):
    """The annotation. Unknown fields are ignored, since the operator may be newer than the agent."""

    # False if the pod neither takes caches nor offers them.
    share: bool = True
    # What a sibling must present to fetch this pod's caches.
    key: str = Field("", repr=False)
    # Best first. A new pod takes the first `base` that it can get, and the `learned` of each.
    donors: list[Donor] = Field(default_factory=list, max_length=MAX_DONORS)
    # Only for a pod of a version that is being rolled out.
    gate: Gate | None = None
