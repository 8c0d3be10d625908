"""A worker's life. The front end starts it, and closes the connection to end it."""

import argparse
import ctypes
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from memwatch import MemwatchError, Recorder
from memwatch_runtime.kv.pages import PageError
from memwatch_runtime.link import Link
from memwatch_runtime.messages import Abort, Failed, Load, Progress, Started, Submit, Tokens, ToWorker

_PR_SET_PDEATHSIG = 1


def main() -> int:
    parser = argparse.ArgumentParser()
    for name in ("--parent", "--socket", "--rank"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--run-dir", type=Path)
    options = parser.parse_args()
    # SIGKILL, because a worker that is stuck in a kernel would not notice anything gentler.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != options.parent:
        return 1
    # Supervisors signal every process at once, and the front end decides when its worker stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # OpenMP's threads spin for milliseconds by default. Beside one busy neighbour they then spin on
    # the core that the thread they wait for needs, and decoding is up to ten times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

    link: Link[ToWorker] = Link(socket.socket(fileno=options.socket), ToWorker)
    with Recorder(options.run_dir, role="worker", rank=options.rank) as recorder:
        try:
            link.send(Started(recorder.address, str(recorder.path) if recorder.path else None))
            _serve(link, recorder)
        except ConnectionError:
            recorder.close()  # Here, while the traceback still holds the engine, so that the last ledger has it.
        except Exception as error:
            if isinstance(error, PageError):
                recorder.event("kv_miscount", str(error))
            explained = isinstance(error, MemwatchError)
            if not explained and "out of memory" not in str(error):
                traceback.print_exc()
            recorder.close(type(error).__name__)
            with suppress(ConnectionError):
                link.send(Failed(str(error) if explained else f"{type(error).__name__}: {error}"))
            return 1
    return 0


def _serve(link: Link[ToWorker], recorder: Recorder) -> None:
    # Imported here so that their cost is measured, and while the front end reads the model's config.
    with recorder.startup("imports", "baseline/imports"):
        import torch

        from memwatch_runtime.devices import open_device
        from memwatch_runtime.worker.startup import Startup

    load = link.receive()
    if not isinstance(load, Load):
        raise TypeError(f"expected Load, not {type(load).__name__}")
    link.send(Progress("context"))
    with recorder.startup("context", "baseline/context"):
        device = open_device(load.settings, recorder)
    with torch.inference_mode():
        engine, ready = Startup(load, device, recorder, link.send).run()
        link.send(ready)
        while True:
            while engine.scheduler.idle or link.has_message():
                message = link.receive()
                if not isinstance(message, Submit | Abort):
                    raise TypeError(f"a serving worker cannot take {type(message).__name__}")
                engine.handle(message)
            if tokens := engine.step():
                link.send(Tokens(tokens))


if __name__ == "__main__":
    sys.exit(main())
