"""Parses Kubernetes quantities. The client's own parser would import its whole API."""

import re
from decimal import Decimal
from typing import Any

_SCALES = {"": Decimal(1), "m": Decimal("0.001")} | {
    unit: Decimal(base) ** power
    for base, units in ((1000, "k M G T P E"), (1024, "Ki Mi Gi Ti Pi Ei"))
    for power, unit in enumerate(units.split(), 1)
}


def amount(value: Any) -> Any:
    """Returns a quantity's value, the same for 0.5 and "500m". Anything else is returned unchanged."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]{1,2})?)([A-Za-z]*)", str(value))
    return Decimal(match[1]) * _SCALES[match[2]] if match and match[2] in _SCALES else value
