"""A worker's life. Its node starts it, and the front end closes the connection to end it."""

import argparse
import ctypes
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from memwatch import MemwatchError, Recorder
from memwatch.analysis.oom import is_out_of_memory
from memwatch_runtime.ipc.link import Link
from memwatch_runtime.ipc.messages import Failed, LoadModel, MinReduce, Progress, Started, ToWorker
from memwatch_runtime.scheduler.kv.pages import PageError
from memwatch_runtime.worker.activity import Activity, PeerLostError

_PR_SET_PDEATHSIG = 1
# How long a rank that has lost a peer waits to learn that the server is merely stopping.
_STOPPING_SECONDS = 0.5
Message = TypeVar("Message")


def main() -> int:
    parser = argparse.ArgumentParser()
    for name in ("--parent", "--socket", "--rank", "--store-listener"):
        parser.add_argument(name, type=int)
    for name in ("--model", "--run-dir"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    # SIGKILL, because a worker that is stuck in a kernel would not notice anything gentler.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != options.parent:
        return 1
    # Supervisors signal every process at once, and the front end decides when its workers stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # OpenMP's threads spin for milliseconds by default. Beside one busy neighbour they then spin on
    # the core that the thread they wait for needs, and decoding is up to ten times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # torch.distributed would keep its last 2,000 collectives, in 3 MiB that no owner claims.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")

    link: Link[ToWorker] = Link(socket.socket(fileno=options.socket), ToWorker)
    activity = Activity()
    with Recorder(
        options.run_dir, role="worker", rank=options.rank, commands={"activity": activity.describe}
    ) as recorder:
        try:
            link.send(Started(recorder.address, str(recorder.path) if recorder.path else None))
            _serve(options, link, recorder, activity)
        except Exception as error:
            # Closed here, while the traceback still holds the engine, so that the last ledger has it.
            lost = isinstance(error, PeerLostError)
            if isinstance(error, ConnectionError) or (lost and link.closes_within(_STOPPING_SECONDS)):
                recorder.close()
                return 0
            _fail(error, link, recorder)
    return 1


def _fail(error: Exception, link: Link[ToWorker], recorder: Recorder) -> None:
    if isinstance(error, PageError):
        recorder.event("kv_miscount", str(error))
    if not isinstance(error, MemwatchError | PeerLostError) and not is_out_of_memory(error):
        traceback.print_exc()
    recorder.close(type(error).__name__)
    reason = str(error) if isinstance(error, MemwatchError) else f"{type(error).__name__}: {error}"
    with suppress(ConnectionError):
        link.send(Failed(reason, collateral=isinstance(error, PeerLostError)))


def _expect(link: Link[ToWorker], kind: type[Message]) -> Message:
    if not isinstance(message := link.receive(), kind):
        raise TypeError(f"expected {kind.__name__}, not {type(message).__name__}")
    return message


def _serve(options: argparse.Namespace, link: Link[ToWorker], recorder: Recorder, activity: Activity) -> None:
    """Ends only with an exception."""
    # Imported here so that their cost is measured, and while the front end reads the model's config.
    with recorder.startup("imports", "baseline/imports"):
        import torch

        from memwatch_runtime.devices.select import open_device
        from memwatch_runtime.worker.engine import Leader, follow
        from memwatch_runtime.worker.startup import Startup
        from memwatch_runtime.worker.tp_group import TPGroup

    load = _expect(link, LoadModel)
    link.send(Progress("context"))
    with recorder.startup("context", "baseline/context"):
        here = load.topology.ranks_a_node
        device = open_device(load.settings, recorder, options.rank % here, here)
    with recorder.startup("ranks", "communication"):
        group = TPGroup.join(
            options.rank, load.topology, load.store, options.store_listener, device, activity
        )

    def agree(offer: int) -> int:
        link.send(MinReduce(offer))
        return _expect(link, MinReduce).value

    with torch.inference_mode():
        rank = Startup(load, options.model, device, group, recorder, activity, link.send, agree).run()
        link.send(rank.ready)
        if group.rank > 0:
            follow(rank, group, recorder, activity, link.send)
        leader = Leader(rank, group, recorder, activity, link.send)
        while True:
            if not leader.step():
                leader.handle(link.receive())
            while link.has_message():
                leader.handle(link.receive())


if __name__ == "__main__":
    status = main()
    # The recording is closed. Tearing a process group down would wait for ranks that may be gone.
    sys.stderr.flush()
    os._exit(status)
