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
        """Imports a name on first use, so that a pytest run that only loads the plugin starts quickly."""
        modules = {
            "Recorder": "agent.recorder",
            "record": "agent.recorder",
            "Ledger": "ledger",
            "Plan": "plans",
        }
        if name not in modules:
            raise AttributeError(f"module 'memwatch' has no attribute {name!r}")
        return getattr(import_module(f"memwatch.{modules[name]}"), name)


__version__ = "0.1.0"
__all__ = ["Ledger", "MemwatchError", "Plan", "Recorder", "record"]
