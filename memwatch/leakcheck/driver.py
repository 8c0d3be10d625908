"""Sends a check's requests, and reads its processes between them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from memwatch.leakcheck.deadline import Deadline
from memwatch.leakcheck.processes import Change, ProbeError, WatchedProcess, noise_of

#: Requests are sent in batches of at most this many, with a look at the clock between them.
BATCH = 32
Result = TypeVar("Result")


@dataclass(frozen=True)
class RequestKind:
    """One kind of request, which is sent apart from the others so that it can be named as a trigger."""

    name: str
    #: Sends this many, and returns when they are answered.
    send: Callable[[int], None]
    #: How many different requests it goes round. Each is sent at least once.
    variants: int = 1


class Driver:
    def __init__(
        self, subjects: Sequence[WatchedProcess], rest: Callable[[], object], deadline: Deadline
    ) -> None:
        """`rest` returns once nothing is in progress in any subject, as far as can be seen."""
        self.subjects, self.rest, self._deadline = list(subjects), rest, deadline
        #: By kind, the requests that were sent and the seconds spent sending them.
        self.sent: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        #: The share of a subject's allowance that a request took, in the last window.
        self.cost = 0.0
        self._counted: set[WatchedProcess] = set()

    def send(self, kind: RequestKind, count: int) -> None:
        for left in range(count, 0, -BATCH):
            self._deadline.check(kind.name)
            started = time.monotonic()
            kind.send(min(left, BATCH))
            self.sent[kind.name] += min(left, BATCH)
            self.seconds[kind.name] = self.seconds.get(kind.name, 0) + time.monotonic() - started

    def window(
        self, kind: RequestKind, size: int, subjects: Sequence[WatchedProcess], patience: float = 0
    ) -> dict[WatchedProcess, Change]:
        """Sends `size` requests, and returns what they did. With `patience`, it lets the subjects settle."""
        before, spent = {subject: subject.vitals for subject in subjects}, [x.spent for x in subjects]
        self.send(kind, size)
        self.read(subjects)
        self.cost = max(x.spent - earlier for x, earlier in zip(subjects, spent, strict=True)) / size
        unsettled = {subject: subject.vitals for subject in subjects}
        self._settle(subjects, patience)
        return {
            x: replace(
                Change.between(before[x], x.vitals, size),
                given_back=Change.between(x.vitals, unsettled[x], size).growth,
            )
            for x in subjects
        }

    def affordable(self, wanted: int, parts: int) -> int:
        """Returns as many requests as wanted, or as would take one of that many parts of the room left."""
        left = max(0.2, 1 - max(subject.spent for subject in self.subjects))
        return max(2, int(min(wanted, left / parts / max(self.cost, 1e-12))))

    def read(self, subjects: Sequence[WatchedProcess], **options: bool) -> None:
        self.rest()
        self.each(subjects, lambda subject: subject.read(**options))

    def _settle(self, subjects: Sequence[WatchedProcess], quiet_seconds: float) -> None:
        """Sends nothing until no level has fallen for that long. Work that sleeps looks like rest."""
        lowest = {(x, name): level for x in subjects for name, level in x.vitals["levels"].items()}
        until = time.monotonic() + quiet_seconds
        while (left := until - time.monotonic()) > 0:
            self._deadline.check("a wait for timers to run")
            time.sleep(min(left, quiet_seconds / 2, 2))
            self.read(subjects)
            for (subject, name), level in lowest.items():
                if (now := subject.vitals["levels"].get(name, level)) <= level - noise_of(name).amount:
                    lowest[subject, name], until = now, time.monotonic() + quiet_seconds

    def census(self, subjects: Sequence[WatchedProcess]) -> dict[WatchedProcess, Any]:
        """Leaves out a subject that cannot take one."""
        self._counted.update(asked := [subject for subject in subjects if subject.is_open])
        return {
            x: census for x, census in self.each(asked, WatchedProcess.census).items() if census is not None
        }

    def forget_censuses(self) -> None:
        for subject in self._counted:
            with suppress(OSError, ProbeError):
                subject.call("forget")

    def each(
        self, subjects: Sequence[WatchedProcess], ask: Callable[[WatchedProcess], Result]
    ) -> dict[WatchedProcess, Result]:
        if len(subjects) < 2:  # It may be this very process, where a new thread would show.
            return {subject: ask(subject) for subject in subjects}
        with ThreadPoolExecutor(min(16, len(subjects))) as pool:
            return dict(zip(subjects, pool.map(ask, subjects), strict=True))
