"""The leak check: it sends each kind of request apart, and looks for growth in every process.

Each kind is first screened with cheap readings. Only a process that keeps growing goes to `GrowthTracker`,
which takes censuses. The check ends by planting a known allocation in each process, to prove that its
probes work. `verdict.verdict_of` turns a finished check into a result.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from memwatch.analysis.growth import Limits, Point, judge
from memwatch.leakcheck.deadline import Deadline
from memwatch.leakcheck.driver import BATCH, Driver, RequestKind
from memwatch.leakcheck.following import GrowthTracker
from memwatch.leakcheck.processes import WatchedProcess, noise_of
from memwatch.leakcheck.rules import CheckRules
from memwatch.leakcheck.sensitivity import Sensitivity, requests_to_outgrow
from memwatch.leakcheck.suspects import PLATEAU_SHARE, Place, Series, Suspect
from memwatch.probes.levels import GPU_OUTSIDE, HEAP_FREE, SEGMENTS
from memwatch.units import MIB

#: A screening window has a whole batch of requests, or as many as fit in `_WINDOW_SECONDS`, but never fewer
#: than `_SMALLEST_WINDOW`.
_SMALLEST_WINDOW, _WINDOW_SECONDS = 8, 6
_SCREENING_WINDOWS = 5
#: Growth in rare steps, which a short window misses, is followed in windows of at least this many requests.
_MIXED_WINDOW = 256
#: A GPU's driver shows growth only in steps of this size, so a process on a GPU always gets mixed windows,
#: and longer ones.
_DRIVER_STEP, _DRIVER_WINDOW = 2 * MIB, 1024
#: The name of the kind that mixes all the others.
MIXED = "any request"


class LeakCheck:
    """One leak check of a set of processes.

    `wait_until_idle` returns once no work is in progress in any of them. `new_processes` is called after each
    kind's warm-up, and returns any that have started since. `say` is given lines of progress.
    """

    def __init__(
        self,
        processes: Sequence[WatchedProcess],
        wait_until_idle: Callable[[], object],
        rules: CheckRules,
        deadline: Deadline,
        say: Callable[[str], None] = lambda text: None,
        new_processes: Callable[[], Sequence[WatchedProcess]] = list,
    ) -> None:
        self.driver, self.rules = Driver(processes, wait_until_idle, deadline), rules
        self._say, self._new_processes = say, new_processes
        self.sensitivity = Sensitivity()
        self.tracker = GrowthTracker(self.driver, rules, self.sensitivity, say)
        #: The freed bytes that each process's malloc has come to keep, in the screening windows.
        self.heap_free: Counter[WatchedProcess] = Counter()
        #: The kinds that were not sent, because a leak had used up a process's growth allowance.
        self.unsent: list[str] = []
        #: Each level over the screening windows of all kinds, joined end to end.
        self._screened: defaultdict[Place, list[Point]] = defaultdict(lambda: [Point(0, 0)])

    @property
    def processes(self) -> list[WatchedProcess]:
        return self.driver.processes

    @property
    def suspects(self) -> list[Suspect]:
        return list(self.tracker.suspects.values())

    def run(self, kinds: Sequence[RequestKind]) -> None:
        """Checks each kind in turn.

        Raises `OutOfTimeError`, or whatever a request or a reading raises. What was found until then is kept.
        """
        try:
            self.driver.read(self.processes)
            for number, kind in enumerate(kinds):
                if any(x.state == "leak" and x.process.allowance_spent >= 1 for x in self.suspects):
                    self.unsent = [kind.name for kind in kinds[number:]]
                    return
                self._say(f"[{number + 1}/{len(kinds)}] {kind.name}")
                self._check_kind(kind, len(kinds) - number)
            self._check_mixture(kinds)
            self._say("planting a known allocation in each process that has an agent")
            self.driver.read(self.processes, with_control=True)
        finally:
            self.driver.forget_censuses()

    def _check_kind(self, kind: RequestKind, kinds_left: int) -> None:
        cpu_before = {process: process.usage.cpu_ns for process in self.processes}
        size = self._warm_up(kind)
        if found := self._new_processes():
            self.processes.extend(found)
            self.driver.read(found)
        # A process that used no CPU time, such as a wrapping shell, cannot leak with requests.
        working = [x for x in self.processes if x.usage.cpu_ns is None or x.usage.cpu_ns != cpu_before.get(x)]
        needed = [requests_to_outgrow(process) for process in working]
        size = max(size, math.ceil(kind.variants / 2), *(x for x in needed if x <= self.rules.horizon))
        self.sensitivity.windows[kind.name] = size = self.driver.affordable(size, 10 * kinds_left)
        if growing := self._screen(kind, size):
            self.tracker.follow(kind, growing, size)
        unsent_variants = kind.variants - self.driver.sent[kind.name]
        if growing or unsent_variants > 0:  # Otherwise the last screening window's reading is still current.
            self.driver.send(kind, unsent_variants)
            self.driver.read(self.processes)
        for process in working:
            self.sensitivity.note_hidden(process, kind.name, self.driver.sent[kind.name] - size)

    def _check_mixture(self, kinds: Sequence[RequestKind]) -> None:
        """Follows growth that comes in rare steps, in long windows of all kinds together."""
        on_gpus = [process for process in self.processes if GPU_OUTSIDE in process.usage.levels]
        if growing := list(dict.fromkeys([*on_gpus, *self._growing_in_steps()])):
            self._say("all kinds, mixed")
            self.tracker.follow(_mixture(kinds), growing, (_DRIVER_WINDOW if on_gpus else _MIXED_WINDOW) // 2)
        for process in on_gpus:
            self.sensitivity.note(process, MIXED, _DRIVER_STEP / _DRIVER_WINDOW)

    def _warm_up(self, kind: RequestKind) -> int:
        """Sends the first few requests, and returns how many a screening window has time for."""
        count = self.driver.affordable(_SMALLEST_WINDOW, 4)
        seconds = self.driver.warm_up(kind, count)
        fitting = int(_WINDOW_SECONDS / max(seconds, 1e-6)) * count
        return max(_SMALLEST_WINDOW, min(BATCH, fitting))

    def _screen(self, kind: RequestKind, size: int) -> list[WatchedProcess]:
        """Sends a few windows, and returns the processes that are not clearly steady."""
        series: dict[Place, Series] = {}
        for number in range(1, _SCREENING_WINDOWS + 1):
            for process, change in self.driver.window(kind, size, self.processes).items():
                self.heap_free[process] += change.growth.get(HEAP_FREE, 0)
                for key, growth in change.unexplained([]).items():
                    place = Place(process, key)
                    each = series.setdefault(place, Series(key, math.inf, change.requests + 1))
                    each.add(change.requests, growth)
                    last = self._screened[place][-1]
                    self._screened[place].append(Point(last.progress + change.requests, last.level + growth))
            is_clear = all(x.growth.recurs or not (x.is_rising or x.is_blurred) for x in series.values())
            if number >= 2 and is_clear:
                break
        unclear = set()
        for place, each in series.items():
            # A level is blurred if a backlog from the kind before is still draining. Following waits for it.
            if each.is_rising or each.is_blurred:
                unclear.add(place.process)
            else:
                self.sensitivity.note_series(place.process, kind.name, each)
        return [process for process in self.processes if process in unclear]

    def _growing_in_steps(self) -> list[WatchedProcess]:
        """Returns the processes that kept growing over all the screening windows, for no known cause."""
        growing, explained = [], {x.process for x in self.suspects if x.state != "plateau"}
        for (process, key), points in self._screened.items():
            half = points[-1].progress / 2
            limits = Limits(noise_of(key), math.inf, half, PLATEAU_SHARE, half)
            if process not in explained and key != SEGMENTS and judge(points, limits).recurs:
                growing.append(process)
        return growing


def _mixture(kinds: Sequence[RequestKind]) -> RequestKind:
    """Returns a kind that sends a few requests of each of `kinds` in turn."""
    turn = 0

    def send(count: int) -> None:
        nonlocal turn
        for left in range(count, 0, -_SMALLEST_WINDOW):
            turn += 1
            kinds[turn % len(kinds)].send(min(left, _SMALLEST_WINDOW))

    return RequestKind(MIXED, send)
