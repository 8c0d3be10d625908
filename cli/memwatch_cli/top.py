"""`memwatch top`."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live

from memwatch.errors import MemwatchError
from memwatch.leakcheck.endpoint import FAILURES, Endpoint
from memwatch.recording.runs import open_newest
from memwatch_cli import options
from memwatch_cli.errors import explained
from memwatch_reports import top as view
from memwatch_reports.as_json import summary
from memwatch_reports.states import Notice

#: A trend covers this many seconds. Reading may take up to this share of the time.
_TREND_SECONDS, _READING_SHARE = 300, 0.1
Trends = Mapping[view.Place, Sequence[int]]
Source = Callable[[], tuple[str, Mapping[str, Any], Trends]]


def top(
    run: Annotated[
        str | None, typer.Argument(help="A run's folder, or a server's URL.", show_default="the newest run")
    ] = None,
    api_key: options.ApiKey = None,
    once: Annotated[bool, typer.Option("--once", help="Print one screen, as it does into a pipe.")] = False,
) -> None:
    """Watch ranks, owners, trends and findings, live."""
    console = Console()
    with explained(), suppress(KeyboardInterrupt):
        if run is not None and ":" in run and not Path(run).exists():
            read = _from_server(options.url(run) or "", api_key and api_key.strip())
        else:
            read = partial(_from_folder, None if run is None else Path(run))
        last = read()
        if once or not console.is_terminal:
            console.print(view.render(*last, (console.width, 10**6)))
            return
        with Live(console=console, screen=True, auto_refresh=False) as live:
            lost, took, read_at = None, 0.0, time.time()
            while True:
                live.update(view.render(*last, console.size, lost), refresh=True)
                time.sleep(max(1, took / _READING_SHARE))
                started = time.process_time()
                try:
                    last, lost, read_at = read(), None, time.time()
                except MemwatchError as error:  # What was last seen stays, since that is when it is wanted.
                    lost = Notice("lost", f"Not live: {str(error).removesuffix('.')}.", time.time() - read_at)
                took = time.process_time() - started


def _from_folder(path: Path | None) -> tuple[str, Mapping[str, Any], Trends]:
    now, run = time.time(), open_newest(path, rows=2000)
    trends: Trends = {
        (p.info.host, p.info.pid, device): [
            x.ledger.total_bytes or 0 for x in p.timeline(device) if x.time >= p.last_time - _TREND_SECONDS
        ]
        for p in run.processes
        for device in p.devices
    }
    return str(run.path), summary(run, now, live=True), trends


def _from_server(url: str, key: str | None) -> Source:
    endpoint = Endpoint(url, key, seconds=5)
    trends = defaultdict[view.Place, deque[int]](lambda: deque(maxlen=_TREND_SECONDS))

    def read() -> tuple[str, Mapping[str, Any], Trends]:
        try:
            report = endpoint.get("/memory")
            for ledger in report["ledgers"]:
                trends[view.place(ledger)].append(ledger["total_bytes"] or 0)
            view.render(url, report, {}, (80, 24))
        except FAILURES as error:
            hint = {401: " Give --api-key.", 404: " For another engine, use `memwatch run`."}
            raise MemwatchError(f"{url}: {error}.{hint.get(getattr(error, 'status', 0), '')}") from error
        except (LookupError, TypeError, AttributeError) as error:
            raise MemwatchError(f"{url}/memory is not that of this version of memwatch") from error
        return url, report, {place: list(totals) for place, totals in trends.items()}

    return read
