"""One end of the connection between the front end and a worker, with blocking calls."""

import select
import socket
from typing import Any, Generic, TypeVar

import msgspec

from memwatch_runtime.messages import LENGTH, FromWorker, ToWorker, frame

Incoming = TypeVar("Incoming")


class Link(Generic[Incoming]):
    """`send` and `receive` raise `ConnectionError` once the other end has closed."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.socket = connection
        self.decode = msgspec.msgpack.Decoder(incoming).decode
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def send(self, message: ToWorker | FromWorker) -> None:
        self.socket.sendall(frame(message))

    def has_message(self) -> bool:
        return bool(self._readable.poll(0))

    def receive(self) -> Incoming:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        message: Incoming = self.decode(self._read(length))
        return message

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("the other process has gone")
            data += more
        return data
