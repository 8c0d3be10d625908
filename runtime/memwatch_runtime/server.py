"""The front end's life: start the workers, load the tokenizer, serve, and stop. It never touches CUDA."""

import asyncio
import ctypes
import os
import platform
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec

from memwatch import MemwatchError, __version__
from memwatch.agent import census
from memwatch.ledger import HOST
from memwatch.recording.folders import new_run_folder
from memwatch.recording.live import process_from_reading
from memwatch.recording.records import Run
from memwatch.units import MIB
from memwatch_runtime.budget.frontend import OUTPUT, SOCKETS, FrontEndLimits
from memwatch_runtime.cluster.cluster import Cluster
from memwatch_runtime.cluster.remote import launch
from memwatch_runtime.frontend.buffers import Buffer, FrontEndRecorder
from memwatch_runtime.frontend.console import StartupConsole
from memwatch_runtime.ipc.messages import Progress
from memwatch_runtime.ipc.node_messages import hello
from memwatch_runtime.ipc.port import open_port, reserve_port
from memwatch_runtime.settings import ServerSettings, check_fits

_M_MMAP_THRESHOLD = -3


def serve(settings: ServerSettings) -> None:
    """Returns after SIGINT or SIGTERM. Raises `MemwatchError` if it cannot start, or a worker fails."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # One thread tokenises, and transformers' advice about models that we do not run is only noise.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # glibc would raise this by itself, and each thread would then keep the largest image that it has seen.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MIB)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        port = (
            stack.enter_context(reserve_port(settings.host, settings.port))
            if settings.node_rank == 0
            else None
        )
        console = stack.enter_context(StartupConsole())
        folder = _fetch(settings, console)
        run_dir = _run_folder(settings, console)
        if port is not None:
            stack.enter_context(recorder := FrontEndRecorder(run_dir, role="frontend"))
            cluster = stack.enter_context(Cluster(settings, recorder))
            cluster.start(folder, run_dir)
            _load_and_listen(settings, folder, port, cluster, recorder, console)
        elif settings.dist_init_addr is not None:
            launch(settings.dist_init_addr, hello(settings, folder), folder, run_dir, console.say)


def _fetch(settings: ServerSettings, console: StartupConsole) -> Path:
    from memwatch_models.hub import locate

    console.say(f"Loading {settings.model}")
    return locate(settings.model, weights=settings.engine.load_format != "dummy")


def _run_folder(settings: ServerSettings, console: StartupConsole) -> Path | None:
    if settings.watch == "off":
        return None
    try:
        return new_run_folder(settings.run_dir)
    except (FileExistsError, NotADirectoryError) as error:
        raise MemwatchError(
            f"cannot record in {error.filename}: it is not a folder; set --run-dir"
        ) from error
    except OSError as error:
        console.say(f"Warning: serving without a recording: {error}. Set --run-dir to a writable folder.")
        return None


def _load_and_listen(
    settings: ServerSettings,
    folder: Path,
    port: socket.socket,
    cluster: Cluster,
    recorder: FrontEndRecorder,
    console: StartupConsole,
) -> None:
    console.show(Progress("imports"))
    # Imported here so that their cost is measured, and while the workers do their own.
    with recorder.startup("imports", "baseline/imports"):
        from memwatch_models.families import VISION_MODELS, read_config, read_json

        if read_json(folder / "config.json")["model_type"] not in VISION_MODELS:
            # Only image processors need torch here. Without it,
            # transformers takes a third of the time and memory.
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        from memwatch_models.vision import vision_family
        from memwatch_runtime.cluster.connections import Connections
        from memwatch_runtime.frontend.controls import Controls
        from memwatch_runtime.frontend.dispatcher import Dispatcher
        from memwatch_runtime.frontend.http.app import Service, create_app
        from memwatch_runtime.frontend.http.clients import Clients
        from memwatch_runtime.frontend.http.generation import Admission
        from memwatch_runtime.frontend.http.listener import listen
        from memwatch_runtime.frontend.http.schema import sampling_defaults
        from memwatch_runtime.frontend.images.loader import ImageLoader
        from memwatch_runtime.frontend.images.sources import Sources
        from memwatch_runtime.frontend.prompts import Prompts
        from memwatch_runtime.frontend.text.tokenizer import Tokenizer
        from memwatch_runtime.frontend.watchdog import Watchdog

        config = read_config(folder)
    check_fits(settings.engine, settings.topology, config)
    defaults = sampling_defaults(folder) if settings.sampling_defaults == "model" else {}
    cluster.load(folder, config, console.show)
    console.show(Progress("tokenizer"))
    with recorder.startup("tokenizer", "baseline/tokenizer"):
        tokenizer = Tokenizer(folder, settings.chat_template)
        sources = Sources(settings.allowed_media_domains, settings.allowed_local_media_path)
        if config.vision is not None:  # Its imports and its faults need not wait for the workers' limit.
            ImageLoader(vision_family(folder, config.vision), sources).warm_up()
    versions = {
        "memwatch": __version__,
        "transformers": version("transformers"),
        "python": platform.python_version(),
    }
    recorder.describe(model=settings.model, **versions, **msgspec.structs.asdict(settings.topology))
    ready = cluster.wait_until_ready(console.show)

    def read_memory() -> Run:
        return Run(recorder.run_dir, [*cluster.read_memory(), process_from_reading(recorder.reading())])

    least = min(ready, key=lambda rank: rank.max_total_tokens)
    family = None if config.vision is None else vision_family(folder, config.vision, least.max_encoder_tokens)
    limits = FrontEndLimits.of(settings, family, least.context_length, least.max_running_requests)
    with recorder.startup("routes", "baseline/http"):
        buffers = {owner: Buffer(owner, size) for owner, size in limits.buffers.items()}
        connections, queued = Connections(cluster), settings.max_queued_requests
        dispatcher = Dispatcher(connections, settings.topology, ready, queued, buffers[OUTPUT])
        watchdog = Watchdog(dispatcher, cluster.inspect, recorder, settings.watchdog_timeout, console.say)
        pictures = None if family is None else ImageLoader(family, sources)
        prompts = Prompts(config, tokenizer, pictures, least.context_length, least.max_image_tokens)
        admission = Admission(dispatcher, buffers, limits)
        controls = Controls(dispatcher, len(ready))
        parts = prompts, defaults, admission, dispatcher, controls
        app = create_app(Service(settings, least, *parts, read_memory, cluster.ask, recorder))
    recorder.buffers += buffers.values()
    recorder.plan(HOST, limits.plan(_baseline_bytes(recorder), census.estimated_bytes()))
    if settings.watch == "trace":
        cluster.ask("trace", mode="sample")
    announce = partial(console.announce, read_memory(), least.summary, settings.name, port.getsockname()[:2])
    open_port(port)
    asyncio.run(
        listen(app, port, Clients(limits.connections, buffers[SOCKETS]), dispatcher, watchdog, announce)
    )


def _baseline_bytes(recorder: FrontEndRecorder) -> int:
    return sum(size for owner, size in recorder.ledger(HOST).owners.items() if owner.startswith("baseline/"))
