"""Flush, pause, resume and update, from the front end: one at a time, and on every rank or on none."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import get_args

from memwatch_runtime.frontend.dispatcher import Dispatcher
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.ipc.messages import (
    Control,
    ControlResult,
    Flush,
    Pause,
    PauseReport,
    Resume,
    Stage,
    Tag,
    Update,
)

TAGS: tuple[Tag, ...] = get_args(Tag)
_FLUSH_SECONDS = 10
_MIXED = "an update failed, and the old weights could not be restored; /update_weights_from_disk must succeed"
_BEHIND = "the weights were updated while the request was held back for its client to catch up"

StepBroadcast = Callable[[int, Stage], Control]


@dataclass(frozen=True)
class _Outcome:
    """Of a change that was applied, and then committed or undone."""

    error: str | None = None
    undo_error: str | None = None


class Controls:
    def __init__(self, dispatcher: Dispatcher, ranks: int) -> None:
        self._dispatcher, self._ranks = dispatcher, ranks
        self._lock, self._calls = asyncio.Lock(), itertools.count()
        self._answers: tuple[int, dict[int, ControlResult]] = (-1, {})
        self._answered = asyncio.Event()
        self._paused: set[Tag] = set()
        #: Paused with nothing released.
        self._stopped = False
        #: Whether the weights may be part old and part new.
        self.mixed = False
        dispatcher.on_done, dispatcher.on_close = self._on_done, self._answered.set

    @property
    def paused(self) -> list[Tag]:
        return [tag for tag in TAGS if tag in self._paused]

    @property
    def is_sleeping(self) -> bool:
        return self._stopped or bool(self._paused)

    async def flush(self, patience: float) -> None:
        await self._until(lambda: not self._dispatcher.open, patience)
        async with self._lock:
            if count := len(self._dispatcher.open):
                raise ApiError(400, f"the cache was not flushed: {count} requests are running or waiting")
            self._dispatcher.forget_prefixes()
            try:
                async with asyncio.timeout(_FLUSH_SECONDS):
                    await self._ask(lambda call, stage: Flush(call), "apply")
            except TimeoutError:
                silent = sorted(set(range(self._ranks)) - self._answers[1].keys())
                raise ApiError(503, f"ranks {silent} did not confirm the flush") from None

    async def pause(
        self, tags: Collection[Tag], patience: float, *, backup: bool, abort: bool
    ) -> list[PauseReport]:
        """By rank. With `backup`, the weights are kept on the host where that is possible."""
        order = partial(Pause, tags=[tag for tag in TAGS if tag in tags], backup=backup)
        async with self._lock:
            self._dispatcher.refusal = "the server is pausing"
            try:
                if not abort:
                    await self._until(lambda: not self._dispatcher.open, patience)
                    # A client that does not read must not be able to prevent a pause.
                    if not all(request.job.is_held_back for request in self._dispatcher.open.values()):
                        raise self._busy("paused", patience)
                self._dispatcher.fail_all(ApiError(503, "the server was paused", code="paused"))
                if error := _errors(await self._ask(order, "check")):
                    raise ApiError(400, f"the server was not paused: {error}")
                self._paused.update(tags)
                self._stopped = not self._paused
                if "kv_cache" in tags:
                    self._dispatcher.forget_prefixes()
                if error := _errors(answers := await self._ask(order, "apply")):
                    raise ApiError(500, f"the server is paused, but not all its memory was released: {error}")
                return [answer.freed for answer in answers if answer.freed is not None]
            finally:
                self._set_refusal()

    async def resume(self, tags: Collection[Tag]) -> None:
        async with self._lock:
            if self._paused.intersection(tags):
                order = partial(Resume, tags=[tag for tag in TAGS if tag in tags])
                if error := _errors(await self._ask(order, "check")) or (await self._change(order)).error:
                    raise ApiError(409, f"the server stays paused: {error}", code="resume_refused")
            self._paused.difference_update(tags)
            self._stopped = False
            self._set_refusal()

    async def update(self, folder: str | None, patience: float, *, abort: bool) -> int:
        """With no folder, dummy weights. Returns how many requests arrived meanwhile, and waited for it."""
        order, dispatcher = partial(Update, folder=folder), self._dispatcher
        async with self._lock:
            if abort:
                dispatcher.fail_all(ApiError(503, "the request was aborted for an update of the weights"))
            dispatcher.hold()
            try:
                if not await self._until(lambda: not dispatcher.at_workers, patience):
                    raise self._busy("updated", patience)
                answers = await self._ask(order, "check")
                differing = len({answer.fingerprint for answer in answers}) > 1
                if error := _errors(answers) or (
                    differing and "the machines have different files at that path"
                ):
                    raise ApiError(400, f"nothing was changed: {error}")
                dispatcher.fail_begun(ApiError(503, _BEHIND))
                dispatcher.forget_prefixes()
                outcome = await self._change(order)
                if outcome.error is None:
                    self.mixed = False
                    dispatcher.in_doubt.update(dispatcher.leaders)
                    self._paused.discard("weights")
                    return len(dispatcher.open)
                if outcome.undo_error is None and not self.mixed:
                    raise ApiError(
                        400, f"the update failed, and the old weights were restored: {outcome.error}"
                    )
                self.mixed = True
                dispatcher.fail_all(ApiError(503, _MIXED))
                raise ApiError(503, f"{_MIXED}. The update: {outcome.error}. Restoring: {outcome.undo_error}")
            finally:
                self._set_refusal()
                dispatcher.release()

    @asynccontextmanager
    async def between_steps(self, patience: float) -> AsyncIterator[None]:
        """A block in which no worker has a request. Those that arrive meanwhile wait."""
        async with self._lock:
            self._dispatcher.hold()
            try:
                if not await self._until(lambda: not self._dispatcher.at_workers, patience):
                    raise self._busy("examined", patience)
                yield
            finally:
                self._dispatcher.release()

    async def _change(self, order: StepBroadcast) -> _Outcome:
        error = _errors(await self._ask(order, "apply"))
        return _Outcome(error, _errors(await self._ask(order, "commit" if error is None else "undo")))

    async def _ask(self, order: StepBroadcast, stage: Stage) -> list[ControlResult]:
        """By rank. A rank that never answers is the watchdog's to find, which then closes the dispatcher."""
        dispatcher, call = self._dispatcher, next(self._calls)
        self._answers = (call, answers := dict[int, ControlResult]())
        for leader in dispatcher.leaders:
            dispatcher.connections.send(leader, order(call, stage))
        while len(answers) < self._ranks:
            if dispatcher.closed_because is not None:
                raise ApiError(503, dispatcher.closed_because)
            self._answered.clear()
            await self._answered.wait()
        return [answers[rank] for rank in range(self._ranks)]

    def _on_done(self, rank: int, done: ControlResult) -> None:
        if done.call == self._answers[0]:
            self._answers[1][rank] = done
            self._answered.set()

    def _set_refusal(self) -> None:
        released = f", with {', '.join(self.paused)} released" if self._paused else ""
        paused = f"the server is paused{released}" if self.is_sleeping else None
        self._dispatcher.refusal = _MIXED if self.mixed else paused

    def _busy(self, what: str, patience: float) -> ApiError:
        count = len(self._dispatcher.open)
        return ApiError(
            400,
            f"the server was not {what}: {count} requests are still open after {patience:g} s; "
            "?timeout= waits for longer",
            code="busy",
        )

    @staticmethod
    async def _until(condition: Callable[[], bool], patience: float) -> bool:
        deadline = time.monotonic() + patience
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        return condition()


def _errors(answers: list[ControlResult]) -> str | None:
    """Ranks that say the same are named together."""
    ranks: dict[str, list[str]] = {}
    for rank, answer in enumerate(answers):
        if answer.error is not None:
            ranks.setdefault(answer.error, []).append(str(rank))
    return "; ".join(f"rank {', '.join(saying)}: {error}" for error, saying in ranks.items()) or None
