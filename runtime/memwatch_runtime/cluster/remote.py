"""Both ends of the link to another machine: `launch` runs there, and `RemoteNode` in the front end."""

import itertools
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from memwatch import MemwatchError
from memwatch_runtime.cluster.node import COMMAND_SECONDS, Node
from memwatch_runtime.ipc.link import Link
from memwatch_runtime.ipc.messages import Started
from memwatch_runtime.ipc.node_messages import Answer, Ask, Goodbye, Hello, Inspect, LauncherReply, RankReport

_JOIN_SECONDS = 1800  # Node 0 may be downloading the model.
_ANSWER_SECONDS = 1.6
_EXIT_SECONDS = 10
# After a signal a launcher waits this long, since node 0 usually had it too and is finishing requests.
_SIGNAL_SECONDS = 4


def configure_socket(connection: socket.socket) -> socket.socket:
    """Makes a connection blocking and undelayed. While idle, it notices a lost machine in ten seconds."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 4, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 3}
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


class RemoteNode:
    """The workers on another machine. It inspects them as `Node` does, through that machine's launcher."""

    def __init__(self, connection: socket.socket, ranks: range) -> None:
        self._link: Link[LauncherReply] = Link(connection, LauncherReply)
        self._ranks, self._calls, self._lock = ranks, itertools.count(), threading.Lock()

    def inspect(self, agents: Mapping[int, Started]) -> list[RankReport]:
        reply = self._call(Inspect(next(self._calls), dict(agents)), _ANSWER_SECONDS)
        if isinstance(reply, str):
            return [RankReport(rank, None, silence=reply) for rank in self._ranks]
        return reply.reports

    def ask(self, agents: Mapping[int, Started], command: str, arguments: dict[str, Any]) -> list[Answer]:
        reply = self._call(Ask(next(self._calls), dict(agents), command, arguments), COMMAND_SECONDS + 2)
        if isinstance(reply, str):
            return [Answer(rank, None, error=reply) for rank in self._ranks]
        return reply.answers

    def _call(self, message: Inspect | Ask, timeout: float) -> LauncherReply | str:
        """Sends a message, and returns the launcher's reply or the reason why there is none."""
        deadline = time.monotonic() + timeout
        if self._lock.acquire(timeout=timeout):
            try:
                self._link.send(message)
                while self._link.has_message(max(0, deadline - time.monotonic())):
                    if (reply := self._link.receive()).call == message.call:
                        return reply
            except OSError:
                return "its node's launcher has gone"
            finally:
                self._lock.release()
        return "its node's launcher did not answer"

    def stop(self, failure: str | None) -> None:
        """Tells the launcher to stop its ranks, and why the server failed if it did."""
        with suppress(OSError), self._link.socket:
            self._link.send(Goodbye(failure))


def launch(
    address: tuple[str, int], hello: Hello, model: Path, run_dir: Path | None, say: Callable[[str], None]
) -> None:
    """Runs this machine's ranks until the front end stops. Raises `MemwatchError` if the server failed."""
    say(f"Waiting for node 0 at {address[0]}:{address[1]}")
    topology, number = hello.topology, hello.node
    control: Link[Inspect | Ask | Goodbye] = Link(_connect(address, hello), Inspect | Ask | Goodbye)
    node = Node(model, run_dir, control.socket.getsockname()[0], hello.settings.device)
    try:
        for rank in topology.on_node(number):
            node.start(rank, _connect(address, msgspec.structs.replace(hello, rank=rank), timeout=0))
        say(f"Joined as node {number}, with ranks {', '.join(map(str, topology.on_node(number)))}")
        while not isinstance(message := control.receive(), Goodbye):
            if isinstance(message, Ask):
                answers = node.ask(message.agents, message.command, message.arguments)
                control.send(LauncherReply(message.call, answers=answers))
            else:
                control.send(LauncherReply(message.call, node.inspect(message.agents)))
        if message.failure is not None:
            raise MemwatchError(message.failure)
    except OSError as error:
        raise MemwatchError(f"node 0 has gone, or refused this node; see its log ({error})") from error
    except KeyboardInterrupt:
        control.closes_within(_SIGNAL_SECONDS)
    finally:
        control.socket.close()
        node.stop(_EXIT_SECONDS)


def _connect(address: tuple[str, int], hello: Hello, timeout: float = _JOIN_SECONDS) -> socket.socket:
    """Connects to node 0, retrying until the timeout, and sends `hello`."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection = configure_socket(socket.create_connection(address, timeout=10))
        except OSError as error:
            if time.monotonic() >= deadline:
                raise MemwatchError(f"cannot reach node 0 at {address[0]}:{address[1]}: {error}") from error
            time.sleep(0.3)
        else:
            Link(connection, Hello).send(hello)
            return connection
