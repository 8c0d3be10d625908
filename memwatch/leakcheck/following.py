"""Follows growth in ever longer windows, until it stops or is confirmed as a leak.

There is a census around each window, so that each holder is judged apart from the others. Growth is a leak
once it has passed the horizon and has recurred in a fresh window, which ends with a wait for the program's
timers. Only then is a window traced, to find the line.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from memwatch.agent.census import Holder
from memwatch.analysis.growth import Growth
from memwatch.leakcheck import segments
from memwatch.leakcheck.driver import Driver, RequestKind, tracing
from memwatch.leakcheck.processes import BYTES, Change, WatchedProcess, noise_of
from memwatch.leakcheck.rules import CheckRules
from memwatch.leakcheck.sensitivity import Sensitivity
from memwatch.leakcheck.suspects import Place, Series, Suspect, TracedWindow
from memwatch.probes.levels import MAPPINGS, SEGMENTS, THREADS

#: Steady growth that has taken this share of its process's allowance is not followed to the horizon.
_RUNNING_OUT = 0.3
#: New growth gets this share of the full wait at once, so that unfinished work is not followed for long.
_FIRST_WAIT_SHARE = 1 / 4
#: If a wait frees this share of a window's growth, the readings were being taken too soon.
_TRANSIENT_SHARE = 0.25
_LONGEST_TIMER_SECONDS = 120


class GrowthTracker:
    """Decides whether growth that screening has seen is bounded or a leak, and keeps the suspects."""

    def __init__(
        self, driver: Driver, rules: CheckRules, sensitivity: Sensitivity, say: Callable[[str], None]
    ) -> None:
        self._driver, self._rules, self._sensitivity, self._say = driver, rules, sensitivity, say
        self.suspects: dict[Place, Suspect] = {}
        #: The kinds of request during which another program was filling /dev/shm.
        self.disturbed: list[str] = []

    def follow(self, kind: RequestKind, processes: list[WatchedProcess], screening_size: int) -> None:
        """Sends `kind` until nothing in the processes is undecided, and then traces any new leak.

        A plateau must last `screening_size` requests, and the first window has twice as many.
        """
        horizon, first_size = self._rules.horizon, 2 * screening_size
        for suspect in self.suspects.values():
            if suspect.state != "leak":
                suspect.waited_seconds = 0
        self._driver.census(processes)
        series: dict[Place, Series] = {}
        followed: dict[Place, Series] = {}
        # Once a wait has been seen to free growth, every window ends with a wait of at least `least_wait`.
        size, span, least_wait = first_size, 0, 0.0
        while processes:
            names = ", ".join(process.name for process in processes)
            self._say(f"  growth in {names}: {min(span, horizon):,} of {horizon:,} requests")
            wait = max(least_wait, self._wait_that_is_due(followed))
            changes = self._window_with_census(kind, size, processes, wait)
            if wait > least_wait and any(self._was_given_back(x, changes[x.process]) for x in followed):
                self._say("  the growth was freed during the wait, so each window now ends with one")
                self._start_again(processes, series)
                size, span, least_wait, followed = first_size, 0, wait, {}
                continue
            for process, change in changes.items():
                self._judge(kind, process, change, series, screening_size, wait)
            followed = {x: each for x, each in series.items() if each.is_rising and self._is_open(x)}
            self._attribute_segments(kind, followed, screening_size)
            undecided = {
                x.process for x, each in series.items() if x in followed or each.needs_another_window
            }
            processes = [process for process in processes if process in undecided]
            span = round(max((each.growth.span for each in followed.values()), default=0))
            # Behind a router, only some of the requests reach each process.
            reach = min(change.requests for change in changes.values()) / size
            wanted = min(span, horizon - span) if span < horizon else horizon // 8
            size = self._driver.affordable(max(first_size, int(wanted / min(1, max(0.25, reach)))), 6)
        self._trace_new_leaks(kind, first_size)

    def _window_with_census(
        self, kind: RequestKind, size: int, processes: list[WatchedProcess], wait_seconds: float
    ) -> dict[WatchedProcess, Change]:
        self._driver.read(processes)
        changes = self._driver.window(kind, size, processes, wait_seconds)
        for process, census in self._driver.census(processes).items():
            changes[process] = replace(changes[process], holders=[Holder(**x) for x in census["grown"]])
        return changes

    def _start_again(self, processes: list[WatchedProcess], series: dict[Place, Series]) -> None:
        """Drops the processes' series, and those of their suspects that rest on nothing else."""
        for place in [place for place in series if place.process in processes]:
            del series[place]
            if place in self.suspects and self.suspects[place].state in ("open", "plateau"):
                del self.suspects[place]

    def _is_open(self, place: Place) -> bool:
        return place in self.suspects and self.suspects[place].state == "open"

    def _judge(
        self,
        kind: RequestKind,
        process: WatchedProcess,
        change: Change,
        series: dict[Place, Series],
        least_plateau: int,
        waited_seconds: float,
    ) -> None:
        """Adds one window to the series of each of the process's levels and holders, and updates suspects."""
        holders = {x.key: x for x in change.holders if x.size >= BYTES.allows(change.requests)}
        # An unbounded holder explains growth only from its second window. Otherwise holders that keep
        # changing their names would hide a leak.
        explained = [
            x
            for x in change.holders
            if self._has_limit(x) or (x.key in holders and Place(process, x.key) in series)
        ]
        sizes = {place.key: 0 for place in series if place.process is process}
        sizes |= change.unexplained(explained)
        sizes |= {key: holder.size for key, holder in holders.items()}
        for key, size in sizes.items():
            place = Place(process, key)
            each = series.setdefault(place, Series(key, self._rules.horizon, least_plateau))
            known = self.suspects.get(place)
            was_candidate = known is not None and self._may_be_a_leak(known, each.growth)
            each.add(change.requests, size)
            if not each.is_rising:
                if not each.needs_another_window:
                    self._sensitivity.note_series(process, kind.name, each)
                _note_plateau(kind, known)
            elif not each.is_quiet or known is None:
                suspect = self.suspects.setdefault(place, Suspect(process, key))
                if suspect.state == "plateau":
                    suspect.rates, suspect.size, suspect.requests = {}, 0, 0
                suspect.rates[kind.name], suspect.change = each.growth.rate, change
                suspect.size += size
                suspect.requests += change.requests
                suspect.waited_seconds = max(suspect.waited_seconds, waited_seconds)
                if suspect.state != "leak":
                    suspect.holder = holders.get(key, suspect.holder)
                    is_confirming = was_candidate and waited_seconds >= self._rules.settle_seconds
                    self._note_growth(suspect, each.growth, is_confirming)

    def _note_growth(self, suspect: Suspect, growth: Growth, is_confirming: bool) -> None:
        """Sets the state of a suspect that has just grown. Only a confirming window can make it a leak."""
        if suspect.holder is not None and self._has_limit(suspect.holder):
            suspect.state = "declared"
        elif is_confirming and self._may_be_a_leak(suspect, growth):
            suspect.state, suspect.ran_out = "leak", growth.answer != "leak"
        else:
            suspect.state = "open"

    def _has_limit(self, holder: Holder) -> bool:
        return holder.bound is not None or (holder.is_prefix_cache and not self._rules.flushes)

    def _may_be_a_leak(self, suspect: Suspect, growth: Growth) -> bool:
        """Returns whether the growth has passed the horizon, or is using up the process's allowance."""
        threads, stacks = (self.suspects.get(Place(suspect.process, key)) for key in (THREADS, MAPPINGS))
        share = suspect.allowance_share
        # Leaked threads use up the allowance through their stacks. Whatever else grows with them cannot be
        # followed any further either.
        if threads and stacks and "plateau" not in (threads.state, stacks.state):
            share = max(share, stacks.allowance_share)
        return growth.answer == "leak" or (growth.recurs and share >= _RUNNING_OUT)

    def _wait_that_is_due(self, followed: dict[Place, Series]) -> float:
        """Returns how long the next window must wait at its end, to confirm new growth or a leak."""
        full, wait = self._rules.settle_seconds, 0.0
        for place, each in followed.items():
            suspect = self.suspects[place]
            if self._may_be_a_leak(suspect, each.growth):
                suspect.process.read(with_timers=True)
                wait = max(wait, full, _wait_for_timers(suspect))
            elif not suspect.waited_seconds:
                wait = max(wait, full * _FIRST_WAIT_SHARE)
        if wait >= full:
            self._say(f"  confirming the growth in a fresh window, with {wait:.3g} s for timers to run")
        return wait

    def _was_given_back(self, place: Place, change: Change) -> bool:
        """Returns whether the wait freed much of what the window had added."""
        level = self.suspects[place].level
        freed = change.given_back.get(level, 0)
        return freed >= max(noise_of(level).amount, _TRANSIENT_SHARE * (change.growth.get(level, 0) + freed))

    def _attribute_segments(self, kind: RequestKind, followed: dict[Place, Series], requests: int) -> None:
        """Finds out who is filling /dev/shm, and stops following it if that is another program."""
        place = next((place for place in followed if place.key == SEGMENTS), None)
        if place is None or (suspect := self.suspects[place]).maker or suspect.waited_seconds:
            return
        driver = self._driver
        suspect.maker = segments.find_maker(driver, kind, requests)
        if suspect.maker is None and not segments.follows_requests(driver, place.process, kind, requests):
            del followed[place], self.suspects[place]
            self.disturbed.append(kind.name)
        driver.census([place.process for place in followed])  # The requests just sent belong to no window.

    def _trace_new_leaks(self, kind: RequestKind, requests: int) -> None:
        leaks = [
            x for x in self.suspects.values() if x.state == "leak" and x.process.has_agent and not x.traced
        ]
        if not leaks:
            return
        processes = list(dict.fromkeys(leak.process for leak in leaks))
        self._say("  tracing, to find the line")
        with tracing(processes, mode="all"):
            self._driver.send(kind, requests)
            self._driver.wait_until_idle()
            censuses = self._driver.census(processes)
        for leak in leaks:
            leak.traced = TracedWindow(requests, censuses.get(leak.process, {}))


def _note_plateau(kind: RequestKind, suspect: Suspect | None) -> None:
    """Closes an open suspect that has stopped growing. For a known leak, it drops `kind` as a trigger."""
    if suspect is not None and suspect.state == "open":
        suspect.state = "plateau"
    elif suspect is not None and suspect.state == "leak" and len(suspect.rates) > 1:
        suspect.rates.pop(kind.name, None)


def _wait_for_timers(suspect: Suspect) -> float:
    """Returns the seconds until the process's last timer has run, if it has about one for each request."""
    timers = [x for x in suspect.process.usage.timers if x <= _LONGEST_TIMER_SECONDS]
    return max(timers) + 1 if 4 * len(timers) >= suspect.requests else 0
