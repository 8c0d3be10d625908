"""The front end's life: start the worker, load the tokenizer, serve, and stop. It never touches CUDA."""

import asyncio
import os
import platform
import signal
import socket
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from memwatch import MemwatchError, Recorder, __version__
from memwatch.recording.folders import new_run_folder
from memwatch.recording.live import process_from_reading
from memwatch.recording.records import Run
from memwatch_runtime.console import StartupConsole
from memwatch_runtime.messages import Load, Progress
from memwatch_runtime.port import open_port, reserve_port
from memwatch_runtime.settings import ServerSettings
from memwatch_runtime.supervisor import WorkerProcess


def serve(settings: ServerSettings) -> None:
    """Returns after SIGINT or SIGTERM. Raises `MemwatchError` if it cannot start, or its worker fails."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # One thread tokenises, and transformers' advice about models that we do not run is only noise.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        port = stack.enter_context(reserve_port(settings.host, settings.port))
        console = stack.enter_context(StartupConsole())
        folder = _fetch(settings, console)
        run_dir = _run_folder(settings, console)
        recorder = stack.enter_context(Recorder(run_dir, role="frontend"))
        worker = WorkerProcess(0, run_dir)
        stack.callback(worker.stop)
        _load_and_listen(settings, folder, port, worker, recorder, console)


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
    worker: WorkerProcess,
    recorder: Recorder,
    console: StartupConsole,
) -> None:
    console.show(Progress("imports"))
    # Imported here so that their cost is measured, and while the worker does its own.
    with recorder.startup("imports", "baseline/imports"):
        from memwatch_models.families import read_config
        from memwatch_runtime.dispatcher import Dispatcher
        from memwatch_runtime.http.app import create_app
        from memwatch_runtime.http.listener import listen
        from memwatch_runtime.http.openai import OpenAiApi
        from memwatch_runtime.text.tokenizer import Tokenizer

        config = read_config(folder)
    if (settings.engine.context_length or 0) > config.context_length:
        raise MemwatchError(f"--context-length is over the model's own, which is {config.context_length}")
    worker.load(Load(str(folder), config, settings.engine))
    console.show(Progress("tokenizer"))
    with recorder.startup("tokenizer", "baseline/tokenizer"):
        tokenizer = Tokenizer(folder, settings.chat_template)
    versions = {"memwatch": __version__, "transformers": version("transformers")}
    recorder.describe(model=settings.model, python=platform.python_version(), **versions)
    ready = worker.wait_until_ready(console.show)

    dispatcher = Dispatcher(worker, ready.max_running_requests + settings.max_queued_requests)
    name = settings.served_model_name or settings.model
    read_memory = partial(_read_memory, recorder, worker)
    with recorder.startup("routes", "baseline/http"):
        api = OpenAiApi(name, tokenizer, ready.context_length, config.vocab_size, dispatcher)
        app = create_app(api, read_memory, settings.api_key)
    announce = partial(console.announce, read_memory(), ready.summary, name, port.getsockname()[:2])
    open_port(port)
    asyncio.run(listen(app, port, dispatcher, announce))


def _read_memory(recorder: Recorder, worker: WorkerProcess) -> Run:
    return Run(recorder.run_dir, [worker.read_memory(), process_from_reading(recorder.reading())])
