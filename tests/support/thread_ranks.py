"""Tensor-parallel ranks as threads of one process, which start far faster than worker processes do."""

import threading

from memwatch_runtime.worker.tp_group import TPGroup


class Rendezvous:
    """The place where `size` threads exchange values.

    A thread holds `turn` whenever it is not waiting in `gather`, so that only one runs at a time. Ranks
    expect to have a process each: building a vision tower, for one, sets a hook for all of PyTorch.
    """

    def __init__(self, size):
        self.size, self.turn = size, threading.Lock()
        self._barrier, self._values = threading.Barrier(size), [None] * size

    def gather(self, rank, value):
        """Waits for every rank's value, and returns them in order of rank."""
        self._values[rank] = value
        self.turn.release()
        try:
            self._barrier.wait()
            values = list(self._values)
            self._barrier.wait()
        finally:
            self.turn.acquire()
        return values

    def close(self):
        """Makes every wait, now or later, raise `threading.BrokenBarrierError`."""
        self._barrier.abort()


class ThreadGroup(TPGroup):
    """A `TPGroup` whose collectives go through a `Rendezvous` instead of `torch.distributed`."""

    def __init__(self, rank, rendezvous, activity):
        super().__init__(rank, rendezvous.size, activity)
        self._rendezvous = rendezvous

    def all_gather(self, x):
        return self._rendezvous.gather(self.rank, x.clone())

    def all_reduce(self, x):
        return x.copy_(sum(self.all_gather(x)))

    def all_reduce_min(self, value):
        return min(self._rendezvous.gather(self.rank, int(value)))

    def broadcast(self, host_bytes):
        host_bytes.copy_(self.all_gather(host_bytes)[0])
