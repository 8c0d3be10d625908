"""Why a program ran out of memory, from its log, a snapshot of PyTorch's, or a run."""
