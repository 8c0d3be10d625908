"""A memory ledger for any PyTorch program. See docs/library.md.

with memwatch.record() as recorder:
    recorder.own("weights", model)
    with recorder.phase("forward", owner="activations"):
        model(batch)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from memwatch.errors import MemwatchError

if TYPE_CHECKING:
    from memwatch.agent.recorder import Recorder, record
    from memwatch.ledger import Ledger
    from memwatch.plans import Plan
else:

    def __getattr__(name: str) -> object:
        """On first use, so that a pytest run that only loads the plugin pays for none of it."""
        homes = {
            "Recorder": "agent.recorder",
            "record": "agent.recorder",
            "Ledger": "ledger",
            "Plan": "plans",
        }
        if name not in homes:
            raise AttributeError(f"module 'memwatch' has no attribute {name!r}")
        return getattr(import_module(f"memwatch.{homes[name]}"), name)


__version__ = "0.1.0"
__all__ = ["Ledger", "MemwatchError", "Plan", "Recorder", "record"]
