"""A scheduler under a long queue, with no model behind it."""

import itertools
import random
import time

from memwatch_runtime.ipc.messages import Prompt, SamplingParams
from memwatch_runtime.scheduler.encoder_cache import EncoderCacheManager
from memwatch_runtime.scheduler.kv.pool import KvGroup, KvPool
from memwatch_runtime.scheduler.scheduler import Scheduler


class SchedulerLoad:
    """A scheduler whose cache is full, and whose queue is kept at one length. Prompts share their start."""

    def __init__(self, batch: int, queued: int, pages: int) -> None:
        self._random, self._ids, self._queued = random.Random(0), itertools.count(), queued
        self._scheduler = Scheduler(
            pool := KvPool([KvGroup(pages, 1)]), EncoderCacheManager(), batch, 128 * batch
        )
        for number in range(pages // 8):
            pool.open(-1, [])
            pool.extend(-1, 128)
            pool.commit(-1, [number] * 128, 128)
            pool.close(-1)
        self.run(1)

    def run(self, steps: int) -> float:
        """Returns the seconds that a step's planning and committing took."""
        scheduler, seconds = self._scheduler, 0.0
        for _ in range(steps):
            while len(scheduler.waiting) < self._queued:
                own = [self._random.randrange(1 << 30)] * 64
                scheduler.submit(next(self._ids), Prompt([1] * 64 + own), SamplingParams(16))
            seconds -= time.perf_counter()
            plan, _ = scheduler.plan()
            scheduler.commit(plan, {request.request_id: 7 for request in plan.requests})
            seconds += time.perf_counter()
        return seconds / steps
