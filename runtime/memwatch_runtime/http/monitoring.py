"""The routes that show the server's memory: as JSON, as Prometheus series, and as a live page."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Generic, TypeVar

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from memwatch.errors import MemwatchError
from memwatch.recording.records import Run
from memwatch.recording.runs import open_run
from memwatch_reports import page
from memwatch_reports.as_json import summary
from memwatch_reports.prometheus import Reading
from memwatch_runtime.dispatcher import Dispatcher
from memwatch_runtime.http.reply import json_response

_PAGE_ROWS, _SERIES = 1200, "text/plain; version=0.0.4; charset=utf-8"
Result = TypeVar("Result")


class _Shared(Generic[Result]):
    """Callers share work in progress, or a silent worker would make them queue for a second each."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._task: asyncio.Task[Result] | None = None

    async def __call__(self) -> Result:
        if self._task is None:
            self._task = asyncio.create_task(asyncio.to_thread(self._work))
            self._task.add_done_callback(lambda _: setattr(self, "_task", None))
        return await asyncio.shield(self._task)


def monitoring_routes(read_memory: Callable[[], Run], dispatcher: Dispatcher) -> APIRouter:
    routes, read, registry = APIRouter(), _Shared(read_memory), dispatcher.metrics.registry
    open_requests = Gauge(
        "memwatch_open_requests", "Sequences that are running or waiting.", registry=registry
    )
    open_requests.set_function(lambda: len(dispatcher.open))
    whole_page = _Shared(lambda: page.render(_with_history(read_memory()), "live"))
    page_update = _Shared(lambda: page.render(_with_history(read_memory()), "update"))

    @routes.get("/memory")
    async def memory() -> Response:
        return json_response(summary(await read(), now=time.time()))

    @routes.get("/metrics")
    async def metrics() -> Response:
        (reading := CollectorRegistry()).register(Reading(await read(), time.time()))
        return Response(generate_latest(reading) + generate_latest(registry), media_type=_SERIES)

    @routes.get("/")
    async def report(update: bool = False) -> Response:
        return HTMLResponse(
            await (page_update if update else whole_page)(), headers={"Cache-Control": "no-store"}
        )

    return routes


def _with_history(live: Run) -> Run:
    """Each process's recording, where it is here to read. Another machine's is not."""
    recorded = {}
    with suppress(MemwatchError):
        if live.path is not None:
            recorded = {(p.info.pid, p.info.started): p for p in open_run(live.path, _PAGE_ROWS).processes}
    processes = [recorded.get((p.info.pid, p.info.started), p) for p in live.processes]
    unrecorded = [p.info.name for p in live.processes if (p.info.pid, p.info.started) not in recorded]
    notes = (
        [f"No recording is here for {', '.join(unrecorded)}: only the present is shown."]
        if unrecorded
        else []
    )
    return replace(live, processes=processes, notes=notes)
