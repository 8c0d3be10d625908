"""The most that one worker may hold on its device."""

from typing import NamedTuple

from memwatch.errors import MemwatchError
from memwatch.probes.machine import Amount
from memwatch.units import format_bytes
from memwatch_runtime.settings import EngineSettings

#: Of what is free at start, the part that the workers take between them unless told otherwise.
DEFAULT_SHARE = 0.9


class Budget(NamedTuple):
    size: int
    source: str
    #: Whether the user chose it.
    chosen: bool
    #: The size of this rank's share of the device.
    capacity: int


def choose_budget(
    settings: EngineSettings, capacity: Amount, available: Amount, held: int, sharers: int = 1
) -> Budget:
    """`capacity` and `available` are the whole device's, and `held` is what the worker has already."""
    each = "" if sharers == 1 else f", divided among {sharers} ranks"
    share = capacity.size // sharers
    if settings.memory_budget is not None:
        size, source = settings.memory_budget, "--memory-budget"
    elif (fraction := settings.mem_fraction_static) is not None:
        size = int(share * fraction)
        source = (
            f"--mem-fraction-static {fraction:g} of {capacity.source}, {format_bytes(capacity.size)}{each}"
        )
    else:
        source = f"{DEFAULT_SHARE:.0%} of {available.source}, {format_bytes(available.size)}{each}"
        size = min(share, held + int(available.size * DEFAULT_SHARE) // sharers)
        return Budget(
            size, f"{source}, plus the {format_bytes(held)} held at start" if held else source, False, share
        )
    for most, limit in ((share, capacity), (held + available.size // sharers, available)):
        if size > most:
            raise MemwatchError(
                f"the budget of {format_bytes(size)} ({source}) is more than {limit.source}, "
                f"{format_bytes(limit.size)}{each}, allows; lower it to {format_bytes(most)} or less"
            )
    return Budget(size, source, True, share)
