"""Drives each kind of request apart, and follows whatever grows until it stops or passes the horizon.

A kind is first screened with cheap readings. Only in a process that keeps growing is there a census
around each window, and only once that growth is a leak is a window traced.
"""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from memwatch.agent.census import Holder
from memwatch.agent.inspector import GPU, GPU_OUTSIDE, HEAP, HEAP_FREE
from memwatch.leaks.subjects import COARSE_LEVELS, COUNTED, SEGMENTS, Change, Subject
from memwatch.leaks.trend import BYTES, COARSE, COUNT, Trend, Window
from memwatch.units import MIB

# A window has the most requests, unless they would take longer than the time; and never fewer than the least.
_MOST, _LEAST, _WINDOW_SECONDS = 32, 8, 6
_SCREENING_WINDOWS = 5
#: Steady growth that has taken this much of its subject's allowance is not followed to the horizon.
_RUNNING_OUT = 0.3
#: Growth in rare steps, which a short window misses, is followed in windows of at least this many.
_MIXED_WINDOW = 256
#: A GPU's driver shows growth only in steps, so there such windows are always sent, and are longer.
_DRIVER_STEP, _DRIVER_WINDOW = 2 * MIB, 1024
MIXED = "any request"
#: SGLang's, vLLM's and ours. Each is bounded by its KV pool, which may take a million requests to fill.
PREFIX_CACHES = re.compile(r"\.(tree_cache|block_pool|scheduler\.pool|dispatcher\._router)\b")
Result = TypeVar("Result")


class OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class Kind:
    name: str
    #: Sends this many, and returns when they are answered.
    send: Callable[[int], None]


@dataclass
class Growth:
    """A holder, or else a level, that has grown in one subject."""

    subject: Subject
    key: str
    #: "leak", "declared" (it has a limit), "plateau", or "open" while it is being followed.
    state: str = "open"
    #: Per request, by kind.
    rates: dict[str, float] = field(default_factory=dict)
    #: While it was followed.
    size: int = 0
    requests: int = 0
    holder: Holder | None = None
    #: Whether it was cut short, before it could exhaust the process.
    ran_out: bool = False
    #: The last window in which it grew, and the census of the traced one.
    change: Change | None = None
    traced: dict[str, Any] = field(default_factory=dict)

    @property
    def share(self) -> float:
        if self.holder is None:
            return self.subject.share(self.key, self.size)
        return self.subject.share(GPU if self.holder.gpu_bytes else HEAP, self.size)


class Hunt:
    def __init__(
        self,
        subjects: Sequence[Subject],
        rest: Callable[[], object],
        horizon: int,
        seconds: float,
        say: Callable[[str], None] = lambda text: None,
        newcomers: Callable[[], Sequence[Subject]] = list,
    ) -> None:
        """`rest` returns once nothing is in progress in any subject.

        `newcomers` is asked after each warm-up.
        """
        self.subjects, self.horizon, self._rest, self._say = list(subjects), horizon, rest, say
        self._newcomers = newcomers
        self._deadline = time.monotonic() + seconds
        self.growths: dict[tuple[Subject, str], Growth] = {}
        #: By kind: requests sent, seconds spent sending them, and the smallest leak that would have shown.
        self.sent: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self.sensitivity: dict[str, float] = {}
        #: What each subject's allocator has gained in freed memory, outside censuses.
        self.heap_free: Counter[Subject] = Counter()
        #: The kinds that were left out, because leaks had spent the room.
        self.unsent: list[str] = []
        #: The share of a subject's allowance that a request took, in the last window.
        self._cost = 0.0
        self._counted: set[Subject] = set()
        self._screened: dict[tuple[Subject, str], list[Window]] = {}

    def run(self, kinds: Sequence[Kind]) -> None:
        """Raises `OutOfTimeError`, or what a kind or a subject raises. All that was learnt stays."""
        try:
            self._read(self.subjects)
            for number, kind in enumerate(kinds):
                if any(x.state == "leak" and x.subject.spent >= 1 for x in self.growths.values()):
                    self.unsent = [kind.name for kind in kinds[number:]]
                    return
                self._say(f"[{number + 1}/{len(kinds)}] {kind.name}")
                size = self._warm_up(kind, len(kinds) - number)
                if found := self._newcomers():
                    self.subjects += found
                    self._read(found)
                if suspects := self._screen(kind, size):
                    self._follow(kind, suspects, size)
                    self._read(self.subjects)
            on_gpus = [subject for subject in self.subjects if GPU_OUTSIDE in subject.vitals["levels"]]
            if suspects := list(dict.fromkeys([*on_gpus, *self._growing_in_steps()])):
                self._say("all kinds, mixed")
                self._follow(_mixture(kinds), suspects, (_DRIVER_WINDOW if on_gpus else _MIXED_WINDOW) // 2)
            if on_gpus:
                self.sensitivity[MIXED] = max(_DRIVER_STEP / _DRIVER_WINDOW, self.sensitivity.get(MIXED, 0))
        finally:
            for subject in self._counted:
                with suppress(OSError):
                    subject.call("forget")

    def _warm_up(self, kind: Kind, kinds_left: int) -> int:
        """Returns the size of the kind's windows."""
        self._window(kind, count := self._affordable(_LEAST, 4), self.subjects)
        first_cost, before = self._cost, self.seconds[kind.name]
        self._window(kind, count, self.subjects)
        self._cost = min(self._cost, first_cost)  # One step is no rate.
        fitting = int(_WINDOW_SECONDS / max(self.seconds[kind.name] - before, 1e-6)) * count
        return self._affordable(max(_LEAST, min(_MOST, fitting)), 10 * kinds_left)

    def _affordable(self, wanted: int, parts: int) -> int:
        """As many requests as wanted, or as would take one of that many parts of the room that is left."""
        left = max(0.2, 1 - max(subject.spent for subject in self.subjects))
        return max(2, int(min(wanted, left / parts / max(self._cost, 1e-12))))

    def _screen(self, kind: Kind, size: int) -> list[Subject]:
        """Returns the subjects in which something is still growing."""
        trends: dict[tuple[Subject, str], Trend] = {}
        for number in range(1, _SCREENING_WINDOWS + 1):
            for subject, change in self._window(kind, size, self.subjects).items():
                self.heap_free[subject] += change.growth.get(HEAP_FREE, 0)
                for key, growth in change.levels([]).items():
                    trend = trends.setdefault((subject, key), _trend(key, change.requests + 1))
                    trend.windows.append(Window(change.requests, growth))
            rising = [trend for trend in trends.values() if trend.rising]
            # A window in which much was freed could have hidden a leak.
            blurred = any(
                x.floor is BYTES and x.smallest_seen > 2 * BYTES.per_request for x in trends.values()
            )
            if number >= 2 and all(trend.is_steady for trend in rising) and not blurred:
                break
        for place, trend in trends.items():
            if not trend.rising:
                self._screened.setdefault(place, []).extend(trend.windows)
                self._note_sensitivity(kind, trend)
        return [x for x in self.subjects if any(t.rising for (s, _), t in trends.items() if s is x)]

    def _follow(self, kind: Kind, suspects: list[Subject], least: int) -> None:
        trends: dict[tuple[Subject, str], Trend] = {}
        self._census(suspects)
        size, span = 2 * least, 0
        while suspects:
            names = ", ".join(subject.name for subject in suspects)
            self._say(f"  growth in {names}: {min(span, self.horizon):,} of {self.horizon:,} requests")
            self._read(suspects)
            changes = self._window(kind, size, suspects)
            for subject, census in self._census(suspects).items():
                changes[subject] = replace(changes[subject], holders=[Holder(**x) for x in census["grown"]])
            for subject, change in changes.items():
                self._judge(kind, subject, change, trends, least)
            unsettled = {
                place: trend.span
                for place, trend in trends.items()
                if trend.rising and self.growths[place].state == "open"
            }
            suspects = [subject for subject in suspects if any(place[0] is subject for place in unsettled)]
            span, reach = max(unsettled.values(), default=0), min(x.requests for x in changes.values()) / size
            wanted = min(span, self.horizon - span) if span < self.horizon else self.horizon // 8
            size = self._affordable(max(2 * least, int(wanted / min(1, max(0.25, reach)))), 6)
        self._trace(kind, [x for x in self.growths.values() if x.state == "leak" and not x.traced], least)

    def _judge(
        self,
        kind: Kind,
        subject: Subject,
        change: Change,
        trends: dict[tuple[Subject, str], Trend],
        least: int,
    ) -> None:
        holders = {x.key: x for x in change.holders if x.size >= BYTES.allows(change.requests)}
        # An unbounded holder explains growth only from its second window, or ones that keep changing names
        # would hide it.
        explained = [
            x
            for x in change.holders
            if _is_bounded(x) or (x.key in holders and (subject, x.key) in self.growths)
        ]
        sizes = {key: 0 for other, key in trends if other is subject} | change.levels(explained)
        for key, size in (sizes | {key: holder.size for key, holder in holders.items()}).items():
            trend = trends.setdefault((subject, key), _trend(key, least))
            trend.windows.append(window := Window(change.requests, size))
            if trend.is_quiet(window) and (subject, key) not in self.growths:
                self._note_sensitivity(kind, trend)
                continue
            growth = self.growths.setdefault((subject, key), Growth(subject, key))
            if not trend.is_quiet(window):
                if growth.state == "plateau":
                    growth.rates, growth.size, growth.requests = {}, 0, 0
                growth.rates[kind.name], growth.change = trend.rate, change
                growth.size, growth.requests = growth.size + size, growth.requests + change.requests
                if growth.state != "leak":
                    growth.holder = holders.get(key)
                    growth.state = "declared" if growth.holder and _is_bounded(growth.holder) else "open"
                if growth.state == "open" and trend.is_leak(self.horizon):
                    growth.state = "leak"
                elif growth.state == "open" and trend.is_steady and growth.share >= _RUNNING_OUT:
                    growth.state, growth.ran_out = "leak", True
            elif not trend.rising and growth.state != "leak":
                growth.state = "declared" if growth.state == "declared" else "plateau"
                self._note_sensitivity(kind, trend)
            elif not trend.rising and len(growth.rates) > 1:
                growth.rates.pop(kind.name, None)

    def _trace(self, kind: Kind, leaks: list[Growth], requests: int) -> None:
        if not leaks:
            return
        # Any process may have made the files in /dev/shm.
        everyone = any(leak.key == SEGMENTS for leak in leaks)
        traced = [x for x in self.subjects if x.is_open and (everyone or any(y.subject is x for y in leaks))]
        self._say("  tracing, to find the line")
        try:
            self._each(traced, lambda subject: subject.call("trace", mode="all", files=everyone))
            self._send(kind, 2 * requests)
            self._rest()
            censuses = self._census(traced)
        finally:
            self._each(traced, lambda subject: subject.call("trace", mode="off"))
        for leak in leaks:
            leak.traced = {"requests": 2 * requests, "by_subject": censuses}

    def _growing_in_steps(self) -> list[Subject]:
        """Over all the windows that passed, leaving out the two largest steps as warm-up."""
        suspects = []
        for (subject, key), windows in self._screened.items():
            steps, requests = sorted(x.growth for x in windows)[:-2], sum(x.requests for x in windows)
            if sum(steps) >= _trend(key, 0).floor.allows(requests):
                suspects.append(subject)
        return suspects

    def _note_sensitivity(self, kind: Kind, trend: Trend) -> None:
        if trend.floor is not COUNT:
            self.sensitivity[kind.name] = max(trend.smallest_seen, self.sensitivity.get(kind.name, 0))

    def _window(self, kind: Kind, size: int, subjects: Sequence[Subject]) -> dict[Subject, Change]:
        before, spent = {subject: subject.vitals for subject in subjects}, [x.spent for x in subjects]
        self._send(kind, size)
        self._read(subjects)
        self._cost = max(x.spent - earlier for x, earlier in zip(subjects, spent, strict=True)) / size
        return {subject: Change.between(before[subject], subject.vitals, size) for subject in subjects}

    def _send(self, kind: Kind, count: int) -> None:
        for left in range(count, 0, -_MOST):
            if (started := time.monotonic()) > self._deadline:
                raise OutOfTimeError(kind.name)
            kind.send(min(left, _MOST))
            self.sent[kind.name] += min(left, _MOST)
            self.seconds[kind.name] = self.seconds.get(kind.name, 0) + time.monotonic() - started

    def _read(self, subjects: Sequence[Subject]) -> None:
        self._rest()
        self._each(subjects, Subject.read)

    def _census(self, subjects: Sequence[Subject]) -> dict[Subject, Any]:
        self._counted.update(asked := [subject for subject in subjects if subject.is_open])
        taken = self._each(asked, lambda subject: subject.call("census"))
        return {subject: census for subject, census in taken.items() if census is not None}

    def _each(self, subjects: Sequence[Subject], ask: Callable[[Subject], Result]) -> dict[Subject, Result]:
        if len(subjects) < 2:  # It may be this very process, where a new thread would show.
            return {subject: ask(subject) for subject in subjects}
        with ThreadPoolExecutor(min(16, len(subjects))) as pool:
            return dict(zip(subjects, pool.map(ask, subjects), strict=True))


def _is_bounded(holder: Holder) -> bool:
    return holder.bound is not None or bool(PREFIX_CACHES.search(holder.key))


def _trend(key: str, least_plateau: int) -> Trend:
    return Trend(COUNT if key in COUNTED else COARSE if key in COARSE_LEVELS else BYTES, least_plateau)


def _mixture(kinds: Sequence[Kind]) -> Kind:
    turn = 0

    def send(count: int) -> None:
        nonlocal turn
        for left in range(count, 0, -_LEAST):
            kinds[(turn := turn + 1) % len(kinds)].send(min(left, _LEAST))

    return Kind(MIXED, send)
