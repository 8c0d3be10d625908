"""Drives each kind of request apart, and follows whatever grows until it stops or passes the horizon.

A kind is first screened with cheap readings. Only in a process that keeps growing is there a census
around each window. Growth is a leak once it has gone on in a fresh window, which ends with a wait for
timers. Only then is a window traced.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from memwatch.agent.census import Holder
from memwatch.analysis import HORIZON
from memwatch.analysis.growth import Growth, Limits, Point, judge, smallest_visible_rate
from memwatch.leakcheck import SETTLE_SECONDS, segments
from memwatch.leakcheck.deadline import Deadline
from memwatch.leakcheck.driver import BATCH, Driver, RequestKind
from memwatch.leakcheck.processes import BYTES, COUNT, HOST_PARTS, Change, WatchedProcess, noise_of
from memwatch.leakcheck.sensitivity import Sensitivity, requests_to_outgrow
from memwatch.probes.levels import GPU, GPU_OUTSIDE, HEAP, HEAP_FREE, MAPPINGS, SEGMENTS, THREADS
from memwatch.units import MIB

# A window has a whole batch of requests, unless they would take longer than the time; but at least a few.
_LEAST, _WINDOW_SECONDS = 8, 6
_SCREENING_WINDOWS = 5
_PLATEAU_SHARE = 1 / 9
#: Steady growth that has taken this much of its subject's allowance is not followed to the horizon.
_RUNNING_OUT = 0.3
#: Growth in rare steps, which a short window misses, is followed in windows of at least this many.
_MIXED_WINDOW = 256
#: A GPU's driver shows growth only in steps, so there such windows are always sent, and are longer.
_DRIVER_STEP, _DRIVER_WINDOW = 2 * MIB, 1024
#: New growth gets this share of the full wait at once, so that unfinished work is not followed for long.
_FIRST_WAIT_SHARE = 1 / 4
#: If a wait gives back this share of a window's growth, the readings had been taken too soon.
_TRANSIENT_SHARE = 0.25
_LONGEST_TIMER_SECONDS = 120
MIXED = "any request"
#: A subject, and a holder or a level in it.
_Place = tuple[WatchedProcess, str]


@dataclass(frozen=True)
class CheckRules:
    #: Growth with no plateau within this many requests is a leak.
    horizon: int = HORIZON
    #: How long it must outlast the last request, with nothing being freed.
    settle_seconds: float = SETTLE_SECONDS
    #: Whether caches are flushed before each reading, so that no prefix cache can excuse growth.
    flushes: bool = False


@dataclass
class Suspect:
    """A holder, or else a level, that has grown in one subject."""

    subject: WatchedProcess
    key: str
    #: It is "declared" if it has a limit, and "open" while it is being followed.
    state: Literal["open", "plateau", "declared", "leak"] = "open"
    #: Per request, by kind.
    rates: dict[str, float] = field(default_factory=dict)
    #: While it was followed.
    size: int = 0
    requests: int = 0
    holder: Holder | None = None
    #: Whether it was cut short, before it could exhaust the process.
    ran_out: bool = False
    #: The longest wait that it has outlasted.
    waited_seconds: float = 0
    #: The last window in which it grew; and the length and census of the traced one.
    change: Change | None = None
    traced: tuple[int, dict[str, Any]] | None = None
    #: For files in /dev/shm.
    maker: segments.Maker | None = None

    @property
    def level(self) -> str:
        """The level in which its growth shows."""
        if self.holder is None or self.change is None:
            return self.key
        parts = {name: size for name, size in self.change.growth.items() if name in (*HOST_PARTS, GPU)}
        return max(parts, key=lambda name: -abs(parts[name] - self.holder.size) if self.holder else 0)

    @property
    def share(self) -> float:
        if self.holder is None:
            return self.subject.share(self.key, self.size)
        return self.subject.share(GPU if self.holder.gpu_bytes else HEAP, self.size)


class _Series:
    """One level or holder, over consecutive windows."""

    def __init__(self, key: str, horizon: float, least_plateau: float) -> None:
        self.limits = Limits(noise_of(key), horizon, least_plateau, _PLATEAU_SHARE)
        self.points, self.growth = [Point(0, 0)], Growth("steady")
        #: Whether the last window grew by no more than noise.
        self.is_quiet = True

    def add(self, requests: int, change: int) -> None:
        self.points.append(Point(self.points[-1].progress + requests, self.points[-1].level + change))
        self.growth = judge(self.points, self.limits)
        self.is_quiet = change < self.limits.noise.allows(requests)

    @property
    def is_rising(self) -> bool:
        return self.growth.answer != "steady"

    @property
    def visible_rate(self) -> float:
        return smallest_visible_rate(self.points, self.limits.noise)

    @property
    def is_blurred(self) -> bool:
        """Whether so much was freed lately that it could have hidden a leak."""
        return self.limits.noise is BYTES and self.visible_rate > 2 * max(
            BYTES.per_unit, BYTES.amount / (self.points[-1].progress - self.points[-2].progress)
        )


class LeakCheck:
    def __init__(
        self,
        subjects: Sequence[WatchedProcess],
        rest: Callable[[], object],
        rules: CheckRules,
        deadline: Deadline,
        say: Callable[[str], None] = lambda text: None,
        newcomers: Callable[[], Sequence[WatchedProcess]] = list,
    ) -> None:
        """`rest` returns once nothing is in progress in any subject. `newcomers` is asked after warm-ups."""
        self.driver, self.rules = Driver(subjects, rest, deadline), rules
        self._say, self._newcomers = say, newcomers
        self.suspects: dict[_Place, Suspect] = {}
        self.sensitivity = Sensitivity()
        #: What each subject's allocator has gained in freed memory, outside censuses.
        self.heap_free: Counter[WatchedProcess] = Counter()
        #: The kinds that were left out, because leaks had spent the room.
        self.unsent: list[str] = []
        #: The kinds during which another program was filling /dev/shm.
        self.disturbed: list[str] = []
        #: The requests and growth of every screening window.
        self._screened: dict[_Place, list[tuple[int, int]]] = {}

    @property
    def subjects(self) -> list[WatchedProcess]:
        return self.driver.subjects

    def run(self, kinds: Sequence[RequestKind]) -> None:
        """Raises `OutOfTimeError`, or what a kind or a subject raises. All that was learnt stays."""
        try:
            self.driver.read(self.subjects)
            for number, kind in enumerate(kinds):
                if any(x.state == "leak" and x.subject.spent >= 1 for x in self.suspects.values()):
                    self.unsent = [kind.name for kind in kinds[number:]]
                    return
                self._say(f"[{number + 1}/{len(kinds)}] {kind.name}")
                self._try(kind, len(kinds) - number)
            self._try_mixed(kinds)
            self._say("planting a known allocation in each process")
            self.driver.read(self.subjects, with_control=True)
        finally:
            self.driver.forget_censuses()

    def _try(self, kind: RequestKind, kinds_left: int) -> None:
        cpu_before = {subject: subject.vitals.get("cpu_ns") for subject in self.subjects}
        size = self._warm_up(kind)
        if found := self._newcomers():
            self.subjects.extend(found)
            self.driver.read(found)
        # An idle wrapper, such as a shell, cannot leak with requests.
        working = [x for x in self.subjects if x.vitals.get("cpu_ns", -1) != cpu_before.get(x)]
        needed = [requests_to_outgrow(subject) for subject in working]
        size = max(size, math.ceil(kind.variants / 2), *(x for x in needed if x <= self.rules.horizon))
        self.sensitivity.windows[kind.name] = size = self.driver.affordable(size, 10 * kinds_left)
        if growing := self._screen(kind, size):
            self._follow(kind, growing, size)
        self.driver.send(kind, kind.variants - self.driver.sent[kind.name])
        self.driver.read(self.subjects)
        for subject in working:
            self.sensitivity.note_hidden(subject, kind.name, self.driver.sent[kind.name] - size)

    def _try_mixed(self, kinds: Sequence[RequestKind]) -> None:
        on_gpus = [subject for subject in self.subjects if GPU_OUTSIDE in subject.vitals["levels"]]
        if growing := list(dict.fromkeys([*on_gpus, *self._growing_in_steps()])):
            self._say("all kinds, mixed")
            self._follow(_mixture(kinds), growing, (_DRIVER_WINDOW if on_gpus else _MIXED_WINDOW) // 2)
        for subject in on_gpus:
            self.sensitivity.note(subject, MIXED, _DRIVER_STEP / _DRIVER_WINDOW)

    def _warm_up(self, kind: RequestKind) -> int:
        """Returns how many requests a window has time for."""
        driver = self.driver
        driver.window(kind, count := driver.affordable(_LEAST, 4), self.subjects)
        first_cost, before = driver.cost, driver.seconds[kind.name]
        driver.window(kind, count, self.subjects)
        driver.cost = min(driver.cost, first_cost)  # One step is no rate.
        fitting = int(_WINDOW_SECONDS / max(driver.seconds[kind.name] - before, 1e-6)) * count
        return max(_LEAST, min(BATCH, fitting))

    def _screen(self, kind: RequestKind, size: int) -> list[WatchedProcess]:
        """Returns the subjects in which something is still growing."""
        series: dict[_Place, _Series] = {}
        windows: dict[_Place, list[tuple[int, int]]] = {}
        for number in range(1, _SCREENING_WINDOWS + 1):
            for subject, change in self.driver.window(kind, size, self.subjects).items():
                self.heap_free[subject] += change.growth.get(HEAP_FREE, 0)
                for key, growth in change.levels([]).items():
                    each = series.setdefault((subject, key), _Series(key, math.inf, change.requests + 1))
                    each.add(change.requests, growth)
                    windows.setdefault((subject, key), []).append((change.requests, growth))
            is_clear = all(x.growth.recurs or not (x.is_rising or x.is_blurred) for x in series.values())
            if number >= 2 and is_clear:
                break
        # A backlog from the kind before may still be draining. Following waits for it.
        unclear = {place[0] for place, x in series.items() if x.is_rising or x.is_blurred}
        for place, each in series.items():
            self._screened.setdefault(place, []).extend(windows[place])
            if not each.is_rising and not each.is_blurred:
                self._note_sensitivity(kind, place[0], each)
        return [subject for subject in self.subjects if subject in unclear]

    def _follow(self, kind: RequestKind, subjects: list[WatchedProcess], least: int) -> None:
        driver, horizon = self.driver, self.rules.horizon
        series: dict[_Place, _Series] = {}
        for suspect in self.suspects.values():
            suspect.waited_seconds *= suspect.state == "leak"
        driver.census(subjects)
        # Every reading waits for `patience`, once growth has been seen to be given back.
        size, span, patience, followed = 2 * least, 0, 0.0, dict[_Place, _Series]()
        while subjects:
            names = ", ".join(subject.name for subject in subjects)
            self._say(f"  growth in {names}: {min(span, horizon):,} of {horizon:,} requests")
            wait = max(patience, self._wait_that_is_due(followed))
            driver.read(subjects)
            changes = driver.window(kind, size, subjects, wait)
            for subject, census in driver.census(subjects).items():
                changes[subject] = replace(changes[subject], holders=[Holder(**x) for x in census["grown"]])
            if wait > patience and any(self._was_given_back(place, changes[place[0]]) for place in followed):
                self._say("  it was given back, so each reading now waits for that")
                for place in [place for place in series if place[0] in subjects]:
                    del series[place]
                    if place in self.suspects and self.suspects[place].state in ("open", "plateau"):
                        del self.suspects[place]
                size, span, patience, followed = 2 * least, 0, wait, {}
                continue
            for subject, change in changes.items():
                self._judge(kind, subject, change, series, least, wait)
            followed = {x: each for x, each in series.items() if each.is_rising and self._is_open(x)}
            self._attribute_segments(kind, followed, least)
            blurred = {x[0] for x, each in series.items() if each.is_blurred and len(each.points) <= 4}
            subjects = [x for x in subjects if x in blurred or any(place[0] is x for place in followed)]
            span = round(max((each.growth.span for each in followed.values()), default=0))
            reach = min(change.requests for change in changes.values()) / size
            wanted = min(span, horizon - span) if span < horizon else horizon // 8
            size = driver.affordable(max(2 * least, int(wanted / min(1, max(0.25, reach)))), 6)
        self._trace(kind, 2 * least)

    def _is_open(self, place: _Place) -> bool:
        return place in self.suspects and self.suspects[place].state == "open"

    def _judge(
        self,
        kind: RequestKind,
        subject: WatchedProcess,
        change: Change,
        series: dict[_Place, _Series],
        least_plateau: int,
        waited_seconds: float,
    ) -> None:
        holders = {x.key: x for x in change.holders if x.size >= BYTES.allows(change.requests)}
        # An unbounded holder explains growth only from its second window, or ones that keep changing names
        # would hide it.
        explained = [
            x
            for x in change.holders
            if self._has_limit(x) or (x.key in holders and (subject, x.key) in series)
        ]
        sizes = {key: 0 for other, key in series if other is subject} | change.levels(explained)
        for key, size in (sizes | {key: holder.size for key, holder in holders.items()}).items():
            each = series.setdefault((subject, key), _Series(key, self.rules.horizon, least_plateau))
            known = self.suspects.get((subject, key))
            was_candidate = known is not None and self._may_be_a_leak(known, each.growth)
            each.add(change.requests, size)
            if not each.is_rising:
                self._note_sensitivity(kind, subject, each, unless_blurred=len(each.points) <= 4)
                self._close(kind, known)
            elif not each.is_quiet or known is None:
                suspect = self.suspects.setdefault((subject, key), Suspect(subject, key))
                if suspect.state == "plateau":
                    suspect.rates, suspect.size, suspect.requests = {}, 0, 0
                suspect.rates[kind.name], suspect.change = each.growth.rate, change
                suspect.size, suspect.requests = suspect.size + size, suspect.requests + change.requests
                suspect.waited_seconds = max(suspect.waited_seconds, waited_seconds)
                if suspect.state != "leak":
                    suspect.holder = holders.get(key, suspect.holder)
                    self._advance(
                        suspect,
                        each.growth,
                        is_fresh=was_candidate and waited_seconds >= self.rules.settle_seconds,
                    )

    def _advance(self, suspect: Suspect, growth: Growth, *, is_fresh: bool) -> None:
        """For a suspect that has just grown. `is_fresh` is whether that was in a confirming window."""
        if suspect.holder is not None and self._has_limit(suspect.holder):
            suspect.state = "declared"
        elif is_fresh and self._may_be_a_leak(suspect, growth):
            suspect.state, suspect.ran_out = "leak", growth.answer != "leak"
        else:
            suspect.state = "open"

    def _close(self, kind: RequestKind, suspect: Suspect | None) -> None:
        """For a place that is on a plateau."""
        if suspect is not None and suspect.state == "open":
            suspect.state = "plateau"
        elif suspect is not None and suspect.state == "leak" and len(suspect.rates) > 1:
            suspect.rates.pop(kind.name, None)

    def _has_limit(self, holder: Holder) -> bool:
        return holder.bound is not None or (holder.is_prefix_cache and not self.rules.flushes)

    def _may_be_a_leak(self, suspect: Suspect, growth: Growth) -> bool:
        threads, stacks = (self.suspects.get((suspect.subject, key)) for key in (THREADS, MAPPINGS))
        # Threads run out of room through their stacks, and what comes with them cannot be followed further.
        by_threads = threads and stacks and "plateau" not in (threads.state, stacks.state)
        share = max(suspect.share, stacks.share if stacks and by_threads else 0)
        return growth.answer == "leak" or (growth.recurs and share >= _RUNNING_OUT)

    def _wait_that_is_due(self, followed: dict[_Place, _Series]) -> float:
        """Returns how long the next window must wait at its end, to confirm new growth or a leak."""
        full, wait = self.rules.settle_seconds, 0.0
        for place, each in followed.items():
            suspect = self.suspects[place]
            if self._may_be_a_leak(suspect, each.growth):
                suspect.subject.read(with_timers=True)
                wait = max(wait, full, _timers_due(suspect))
            elif not suspect.waited_seconds:
                wait = max(wait, full * _FIRST_WAIT_SHARE)
        if wait >= full:
            self._say(f"  confirming it in a fresh window, with {wait:.3g} s for timers to run")
        return wait

    def _was_given_back(self, place: _Place, change: Change) -> bool:
        """Returns whether the wait freed much of what the window had added."""
        level = self.suspects[place].level
        freed = change.given_back.get(level, 0)
        return freed >= max(noise_of(level).amount, _TRANSIENT_SHARE * (change.growth.get(level, 0) + freed))

    def _attribute_segments(self, kind: RequestKind, followed: dict[_Place, _Series], requests: int) -> None:
        """Stops following /dev/shm if another program is what fills it."""
        place = next((place for place in followed if place[1] == SEGMENTS), None)
        if place is None or (suspect := self.suspects[place]).maker or suspect.waited_seconds:
            return
        suspect.maker = segments.find_maker(self.driver, kind, requests)
        if suspect.maker is None and not segments.follows_requests(self.driver, place[0], kind, requests):
            del followed[place], self.suspects[place]
            self.disturbed.append(kind.name)
        self.driver.census([subject for subject, _ in followed])  # Those requests were in no window.

    def _trace(self, kind: RequestKind, requests: int) -> None:
        leaks = [
            x for x in self.suspects.values() if x.state == "leak" and x.subject.is_open and not x.traced
        ]
        if not leaks:
            return
        driver, subjects = self.driver, list({leak.subject: None for leak in leaks})
        self._say("  tracing, to find the line")
        try:
            driver.each(subjects, lambda subject: subject.call("trace", mode="all"))
            driver.send(kind, requests)
            driver.rest()
            censuses = driver.census(subjects)
        finally:
            driver.each(subjects, lambda subject: subject.call("trace", mode="off"))
        for leak in leaks:
            leak.traced = requests, censuses.get(leak.subject, {})

    def _growing_in_steps(self) -> list[WatchedProcess]:
        """Returns the subjects that kept growing over all the screening windows, for no known cause."""
        growing, explained = [], {x.subject for x in self.suspects.values() if x.state != "plateau"}
        for (subject, key), windows in self._screened.items():
            points = [Point(0, 0)]
            for requests, change in windows:
                points.append(Point(points[-1].progress + requests, points[-1].level + change))
            half = points[-1].progress / 2
            limits = Limits(noise_of(key), math.inf, half, _PLATEAU_SHARE, half)
            if subject not in explained and key != SEGMENTS and judge(points, limits).recurs:
                growing.append(subject)
        return growing

    def _note_sensitivity(
        self, kind: RequestKind, subject: WatchedProcess, series: _Series, unless_blurred: bool = False
    ) -> None:
        if series.limits.noise is not COUNT and not (unless_blurred and series.is_blurred):
            self.sensitivity.note(subject, kind.name, series.visible_rate)


def _timers_due(suspect: Suspect) -> float:
    """Returns when the last of the subject's timers is due, if it has about one for each request."""
    timers = [x for x in suspect.subject.vitals.get("timers", ()) if x <= _LONGEST_TIMER_SECONDS]
    return max(timers) + 1 if 4 * len(timers) >= suspect.requests else 0


def _mixture(kinds: Sequence[RequestKind]) -> RequestKind:
    turn = 0

    def send(count: int) -> None:
        nonlocal turn
        for left in range(count, 0, -_LEAST):
            kinds[(turn := turn + 1) % len(kinds)].send(min(left, _LEAST))

    return RequestKind(MIXED, send)
