"""How a process ended, when it is another that collects it."""

from __future__ import annotations

import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path

#: PIDFD_GET_INFO and its `pidfd_info`, of which the mask and the exit code are used.
_GET_INFO, _INFO, _WANT_EXIT = 0xC040FF0B, struct.Struct("Q52xi"), 8


class Exit:
    """Since Linux 6.15, a pidfd keeps a process's status. Before that, only a zombie's can be read."""

    def __init__(self, pid: int) -> None:
        self._pid, self._descriptor = pid, -1
        with suppress(OSError, AttributeError):
            self._descriptor = os.pidfd_open(pid)

    def status(self) -> int | None:
        """Negative for a signal. None if it is unknown."""
        with suppress(OSError, IndexError, ValueError):
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] == b"Z" and int(fields[49]):  # It also reads 0 if we may not see it.
                return os.waitstatus_to_exitcode(int(fields[49]))
            if fields[0] == b"Z" and os.stat(f"/proc/{self._pid}").st_uid == os.geteuid():
                return 0
        with suppress(OSError, ValueError):
            mask, status = _INFO.unpack(fcntl.ioctl(self._descriptor, _GET_INFO, _INFO.pack(_WANT_EXIT, 0)))
            return os.waitstatus_to_exitcode(status) if mask & _WANT_EXIT else None
        return None

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
