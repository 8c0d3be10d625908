"""All the workers, as the front end sees them: a link to each, and the nodes that can say how they are."""

import os
import select
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from memwatch import MemwatchError, Recorder
from memwatch.analysis.findings import killed_for_memory
from memwatch.recording.live import unreachable
from memwatch.recording.records import Process
from memwatch_models.config import ModelConfig
from memwatch_runtime.cluster.node import Node, answer
from memwatch_runtime.cluster.remote import RemoteNode, tuned
from memwatch_runtime.ipc import node_messages
from memwatch_runtime.ipc.link import Link
from memwatch_runtime.ipc.messages import Failed, FromWorker, LoadModel, MinReduce, Progress, Ready, Started
from memwatch_runtime.ipc.node_messages import Answer, Hello, RankReport
from memwatch_runtime.ipc.port import open_port, reserve_port
from memwatch_runtime.settings import ServerSettings

#: How long workers get to close their recordings: after a signal, and after a failure.
_EXIT_SECONDS, _FAILED_EXIT_SECONDS = 10, 2
Result = TypeVar("Result")


class Cluster:
    def __init__(self, settings: ServerSettings, recorder: Recorder) -> None:
        self.topology, self._settings, self._recorder = settings.topology, settings, recorder
        self.links: dict[int, Link[FromWorker]] = {}
        self._remote: dict[int, RemoteNode] = {}
        self._local: Node | None = None
        self._agents: dict[int, Started] = {}
        self._last_seen: dict[int, Process] = {}
        self._engines = dict.fromkeys(range(self.topology.ranks), settings.engine)
        self._held = ExitStack()
        self._store: str | None = None
        self._meeting: socket.socket | None = None

    def start(self, model: Path, run_dir: Path | None) -> None:
        """Starts this machine's ranks."""
        address, store_listener = None, None
        if self.topology.nodes > 1 and self._settings.dist_init_addr is not None:
            host, port = self._settings.dist_init_addr
            self._meeting = self._held.enter_context(reserve_port(host, port, "--dist-init-addr"))
            open_port(self._meeting, "--dist-init-addr")
            address = self._meeting.getsockname()[0]
            if self.topology.tp_size > 1:
                store_listener = socket.create_server((address, 0), family=self._meeting.family)
                self._store = f"{host}:{store_listener.getsockname()[1]}"
        elif self.topology.tp_size > 1:
            # A file with no name: only this user can open it, and it goes when we do.
            self._store = f"/proc/{os.getpid()}/fd/{(file := os.memfd_create('memwatch-ranks'))}"
            self._held.callback(os.close, file)
        self._local = Node(model, run_dir, address, self._settings.engine.device)
        for rank in self.topology.on_node(0):
            ours, theirs = socket.socketpair()
            self.links[rank] = Link(ours, FromWorker)
            self._local.start(rank, theirs, store_listener if rank == 0 else None)

    def load(self, model: Path, config: ModelConfig, on_progress: Callable[[Progress], None]) -> None:
        if self._meeting is not None:
            on_progress(Progress("nodes"))
            ours = node_messages.hello(self._settings, model)
            with self._meeting:
                while len(self.links) < self.topology.ranks:
                    self._admit(self._meeting.accept()[0], ours)
        for rank in self.links:
            self._send(rank, LoadModel(config, self._engines[rank], self.topology, self._store))

    def wait_until_ready(self, on_progress: Callable[[Progress], None]) -> list[Ready]:
        """By rank."""
        ready: dict[int, Ready] = {}
        offers: list[int] = []
        ranks, collateral = {link.socket: rank for rank, link in self.links.items()}, None
        while len(ready) < len(self.links):
            readable = select.select(list(ranks), [], [], None if collateral is None else 2)[0]
            if not readable:
                raise MemwatchError(collateral)
            rank = ranks[readable[0]]
            try:
                message = self.links[rank].receive()
            except OSError:
                raise MemwatchError(self.exit_reason(rank)) from None
            match message:
                case Started():
                    self._agents[rank] = message
                case Progress() if rank == 0:
                    on_progress(message)
                case Failed(collateral=True):
                    collateral = f"rank {rank} could not reach the others: {message.reason}"
                    del ranks[readable[0]]
                case Failed():
                    raise MemwatchError(
                        message.reason if len(self.links) == 1 else f"rank {rank}: {message.reason}"
                    )
                case MinReduce():
                    offers.append(message.value)
                    if len(offers) == len(self.links):
                        for each in self.links:
                            self._send(each, MinReduce(min(offers)))
                        offers.clear()
                case Ready():
                    ready[rank] = message
        return [ready[rank] for rank in sorted(ready)]

    def inspect(self) -> list[RankReport]:
        """By rank. Returns within two seconds."""
        return sorted(self._on_each_node(lambda node: node.inspect(self._agents)), key=lambda x: x.rank)

    def ask(self, command: str, **arguments: Any) -> list[Answer]:
        """Gives a command to the agent of each rank, and then to the front end's."""
        answers = self._on_each_node(lambda node: node.ask(self._agents, command, arguments))
        ours = answer(None, os.getpid(), self._recorder.address, command, arguments)
        return [*sorted(answers, key=lambda x: x.rank or 0), ours]

    def _on_each_node(self, call: Callable[[Node | RemoteNode], list[Result]]) -> list[Result]:
        nodes = [node for node in (self._local, *self._remote.values()) if node is not None]
        with ThreadPoolExecutor(len(nodes)) as pool:
            return [result for each in pool.map(call, nodes) for result in each]

    def read_memory(self) -> list[Process]:
        """A rank of which nothing can be read is given as unknown."""
        processes = []
        for report in self.inspect():
            if report.process is not None:
                self._last_seen[report.rank] = report.process
            if seen := self._last_seen.get(report.rank):
                processes.append(report.process or unreachable(seen.info, seen.devices, report.silence or ""))
        return processes

    def exit_reason(self, rank: int) -> str:
        """Why a rank's link closed. A kill for memory is also recorded."""
        report = self.inspect()[rank]
        if report.oom_killed and report.process is not None:
            self._recorder.report(killed_for_memory(report.process))
        return f"worker {report.name} {report.ending or f'was lost: {report.silence}'}"

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        failure = str(error) if isinstance(error, Exception) else None
        for rank in sorted(
            self.links, reverse=True
        ):  # Followers first, so that they know why their leader goes.
            self.links[rank].socket.close()
        for node in self._remote.values():
            node.dismiss(failure)
        if self._local is not None:
            self._local.stop(_EXIT_SECONDS if failure is None else _FAILED_EXIT_SECONDS)
        self._held.close()

    def _send(self, rank: int, message: LoadModel | MinReduce) -> None:
        try:
            self.links[rank].send(message)
        except OSError:
            raise MemwatchError(self.exit_reason(rank)) from None

    def _admit(self, connection: socket.socket, ours: Hello) -> None:
        connection.settimeout(5)
        try:
            hello = Link[Hello](connection, Hello).receive(limit=4096)
        except (OSError, msgspec.DecodeError):  # A port scan or a health check.
            connection.close()
            return
        ranks = self.topology.on_node(hello.node)
        if hello.rank is None:
            known = hello.node in self._remote
            self._remote[-1 if known else hello.node] = RemoteNode(
                tuned(connection), ranks
            )  # To be told why.
            for name in ("version", "topology", "model"):
                if (theirs := getattr(hello, name)) != getattr(ours, name):
                    raise MemwatchError(
                        f"node {hello.node} has {name} {theirs}, but node 0 has {getattr(ours, name)}"
                    )
            placement = {name: getattr(hello.settings, name) for name in ("base_gpu_id", "gpu_id_step")}
            self._engines |= dict.fromkeys(ranks, msgspec.structs.replace(ours.settings, **placement))
            if known:
                raise MemwatchError(f"two launches have --node-rank {hello.node}")
        elif hello.node in self._remote and hello.rank in ranks:
            self.links.setdefault(hello.rank, Link(tuned(connection), FromWorker))
