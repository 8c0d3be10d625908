"""Reads the exit status of a process that is not our child, and that another process reaps."""

from __future__ import annotations

import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path

#: The ioctl PIDFD_GET_INFO and its `pidfd_info`, of which only the mask and the exit code are used.
_GET_INFO, _INFO, _WANT_EXIT = 0xC040FF0B, struct.Struct("Q52xi"), 8


class ExitStatus:
    """Gives one process's exit status. Create it while the process still exists.

    Since Linux 6.15, a pidfd keeps the status. Before that, it can be read only from a zombie.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self._descriptor = pid, -1
        with suppress(OSError, AttributeError):
            self._descriptor = os.pidfd_open(pid)

    def read(self) -> int | None:
        """Returns the exit code, the negative of a signal's number, or None if the status is unknown."""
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
