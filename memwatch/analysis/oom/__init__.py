"""Recognises a failed allocation, names its cause, and gives the remedy.

The agent imports this package, so it uses only the standard library.
"""

from memwatch.analysis.oom.diagnosis import USUAL_OUTSIDE_BYTES
from memwatch.analysis.oom.errors import is_out_of_memory, is_refused_allocation

__all__ = ["USUAL_OUTSIDE_BYTES", "is_out_of_memory", "is_refused_allocation"]
