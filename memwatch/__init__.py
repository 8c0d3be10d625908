"""A memory ledger for any PyTorch program. See docs/library.md.

with memwatch.record() as recorder:
    recorder.own("weights", model)
    with recorder.phase("forward", owner="activations"):
        model(batch)
"""

from memwatch.agent.recorder import Recorder, record
from memwatch.errors import MemwatchError
from memwatch.ledger import Ledger
from memwatch.plans import Plan

__version__ = "0.1.0"
__all__ = ["Ledger", "MemwatchError", "Plan", "Recorder", "record"]
