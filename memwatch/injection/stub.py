"""The stub that each Python process of a run gets at its start: a mailbox, a dormant thread and two hooks.

The watcher decides when the agent itself is loaded. Only this module opens descriptors, and only at the
process's start and end, while it has no thread but ours, so none can be confused with the program's. Whatever
goes wrong here, the program goes on.
"""

from __future__ import annotations

import _thread
import atexit
import posix
import sys
import time
from _struct import calcsize, pack

from memwatch.injection import mailbox
from memwatch.injection.dormant import DormantThread
from memwatch.injection.native import Memory, function, sem_wait

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from memwatch.injection.isolation import PrivateModules
    from memwatch.injection.recorder import InjectedRecorder

#: The longest that a thread of the program waits for the agent: at exit, or when an allocation has failed.
_AGENT_TIMEOUT_SECONDS = 10
_AF_UNIX, _SOL_SOCKET, _SCM_RIGHTS, _MSG_NOSIGNAL = 1, 1, 1, 0x4000
_STREAM = 1 | posix.O_NONBLOCK | posix.O_CLOEXEC
_socket, _connect, _sendmsg = function("socket", 3), function("connect", 3), function("sendmsg", 3)
_memfd_create = function("memfd_create", 2)
#: This is the dictionary behind `os.environ`.
_environment = posix.environ
_open, _read, _close, _ftruncate = posix.open, posix.read, posix.close, posix.ftruncate


def install(modules: PrivateModules, watcher: str) -> None:
    """Installs the stub, except in a subinterpreter, which runs `sitecustomize` too."""
    current, main = (function(f"PyInterpreterState_{x}", 0, wide=True)() for x in ("Get", "Main"))
    if current == main:
        Stub(modules, watcher).install()


class Stub:
    """Registers the process and its forks with the watcher, and loads the agent when told to."""

    def __init__(self, modules: PrivateModules, watcher: str) -> None:
        self._modules, self._address = modules, pack("H", _AF_UNIX) + b"\0" + watcher.encode()
        self._mailbox = mailbox.Mailbox()
        forever = iter(self._mailbox.to_agent.filled.address.__int__, None)
        self._thread = DormantThread(self._mailbox.start, map(self._run_pending, map(sem_wait, forever)))
        self._scratch = Memory.map(mailbox.HELLO_BYTES)
        command = [argument[:1000] for argument in sys.orig_argv[:12]]
        #: The program's description. It is encoded once, since each object that a forked child touches costs
        #: it a page fault.
        self._program = mailbox.encode((command, sys.version.partition(" ")[0], modules.roots))
        #: The process that the mailbox and the thread belong to. A child inherits this object.
        self._pid = 0
        self._recorder: InjectedRecorder | None = None
        self._thread_id: int | None = None

    def install(self) -> None:
        self._register("exec")
        atexit.register(self._at_exit)
        posix.register_at_fork(after_in_child=self._after_fork)
        if sys.version_info >= (3, 12):
            _ForkWarningFilter(self._has_no_other_thread).install()

    def _register(self, origin: str) -> None:
        """Hands a new mailbox to the watcher, without waiting for it."""
        self._recorder = self._thread_id = None
        self._commands: list[Any] = []
        self._jobs: list[Callable[[], None]] = []
        self._is_exiting = False
        self._error: Exception | None = None
        ranks = _environment.get(b"RANK", b"")[:9], _environment.get(b"LOCAL_RANK", b"")[:9]
        hello = origin, posix.getppid(), time.time(), _status(), ranks, self._program
        connection, memory = _socket(_AF_UNIX, _STREAM, 0), _memfd_create(mailbox.NAME.encode(), 1)
        try:
            if _connect(connection, self._address, len(self._address)):
                raise ConnectionError("no watcher listens")
            _ftruncate(memory, mailbox.SIZE)
            self._mailbox.share(memory)
            self._thread.start()
            self._pid = posix.getpid()
            self._send(connection, mailbox.encode(hello), memory)
        finally:
            for descriptor in (connection, memory):
                if descriptor >= 0:
                    _close(descriptor)

    def _send(self, connection: int, data: bytes, descriptor: int) -> None:
        """Calls `sendmsg` with an `iovec`, a `cmsghdr` and a `msghdr`, in that order below."""
        at = self._scratch.address
        self._scratch.put(0, pack("PN", at + 64, len(data)))
        self._scratch.put(
            32, rights := pack("Niii0N", calcsize("Niii"), _SOL_SOCKET, _SCM_RIGHTS, descriptor)
        )
        self._scratch.put(64, data)
        _sendmsg(connection, pack("PIPNPNi0N", 0, 0, at, 1, at + 32, len(rights), 0), _MSG_NOSIGNAL)

    def _after_fork(self) -> None:
        try:
            had_mailbox, self._pid = self._pid, 0
            caller = sys._getframe(1).f_globals.get("__name__", "")
            # A child of subprocess is about to exec. A finalizer that forks on our thread is using its stack.
            if not had_mailbox or caller == "subprocess" or _thread.get_ident() == self._thread_id:
                return
            self._modules.drop_unfinished()
            if self._recorder is not None:
                self._recorder.abandon()
            is_worker = caller.startswith("multiprocessing.")
            self._register("multiprocessing" if is_worker else "fork")
            if is_worker:  # It will end by os._exit, just after it has run these.
                sys.modules["threading"]._threading_atexits.insert(0, self._at_exit)
        except Exception:
            pass

    def _has_no_other_thread(self) -> bool:
        """Returns whether the process has just one thread besides ours."""
        try:
            return self._pid == posix.getpid() and posix.stat("/proc/self/task").st_nlink == 2 + 2
        except OSError:
            return False

    def _at_exit(self) -> None:
        """Notes how the program has ended, and lets a running agent take its last sample."""
        try:
            if self._pid != posix.getpid() or self._is_exiting:
                return
            error = getattr(sys, "last_value", None)
            self._error = error if isinstance(error, Exception) else None
            self._is_exiting = True
            if not self._thread.lock_out(0):
                self._mailbox.to_agent.filled.post()
                self._thread.lock_out(_AGENT_TIMEOUT_SECONDS)
            failure = None if self._error is None else type(error).__name__
            note: dict[str, Any] = {"time": time.time(), "failure": failure}
            self._mailbox.exit_note = note  # The rest may fail, if memory has run out.
            if isinstance(error, (MemoryError, RuntimeError, OSError)):
                note |= {"is_memory_error": isinstance(error, MemoryError), "message": str(error)[:2000]}
            self._mailbox.exit_note = note | {"status": _status() if self._has_no_other_thread() else b""}
        except BaseException:
            pass
        finally:
            self._error = None

    def run_on_agent(self, job: Callable[[], None]) -> None:
        """Has the agent's thread run `job`, and waits for it. A thread of the program calls this."""
        if self._pid != posix.getpid() or self._is_exiting or _thread.get_ident() == self._thread_id:
            return
        done = _thread.allocate_lock()
        done.acquire()
        self._jobs += [job, done.release]
        self._mailbox.to_agent.filled.post()
        done.acquire(timeout=_AGENT_TIMEOUT_SECONDS if self._has_watcher() else 0)

    # The rest runs on the agent's thread.

    def _run_pending(self, _: int) -> bool:
        """Runs the waiting jobs and commands. Returns whether the agent has ended."""
        self._thread_id = _thread.get_ident()
        try:
            if (command := self._mailbox.to_agent.take(self._has_watcher)) is not None:
                self._commands.append(command)
            while self._jobs or (self._commands and not self._is_exiting):
                if self._jobs:
                    self._jobs.pop(0)()
                else:
                    answer = self._answer(*self._commands.pop(0)[1:])
                    self._mailbox.to_watcher.send(("answer", *answer), self._has_watcher)
            if self._is_exiting and self._recorder is not None:
                self._recorder.finish(self._error)
        except BaseException:
            return True
        return self._is_exiting

    def _answer(self, command: str, arguments: dict[str, Any]) -> tuple[str | None, str | None]:
        """Runs a command. Returns its result as JSON and None, or None and an error."""
        try:
            if self._recorder is None:
                self._recorder = self._load(arguments)
                return "null", None
            return self._recorder.answer(command, arguments), None
        except Exception as error:
            return None, f"{type(error).__name__}: {error}"

    def _load(self, settings: dict[str, Any]) -> InjectedRecorder:
        """Imports and starts the agent, with the settings in the watcher's first command."""
        resource = self._modules.load("resource")
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        held = self._anonymous_pages()
        self._modules.read = lambda path: self.call("read", path)
        self._modules.load("memwatch.injection.substitutes").install(self._modules, self.call)
        recorder = self._modules.load("memwatch.injection.recorder").InjectedRecorder
        # Each figure can be too high. Faults include copies of pages that a fork had shared, and the
        # resident set includes what the program has taken meanwhile.
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults
        pages = max(0, min(faults, self._anonymous_pages() - held))
        return recorder(self, own_bytes=pages * resource.getpagesize(), **settings)  # type: ignore[no-any-return]

    def _anonymous_pages(self) -> int:
        _, resident, shared, *_ = self.call("read", "/proc/self/statm").split()
        return int(resident) - int(shared)

    def call(self, name: str, *arguments: Any) -> Any:
        """Has the watcher do something, such as read a file. Raises `OSError`."""
        if _thread.get_ident() != self._thread_id or self._pid != posix.getpid():
            raise OSError("only the agent's thread can call the watcher")
        if self._is_exiting and self._recorder is None:
            raise SystemExit  # The program must not wait for the rest of the agent to load.
        self._mailbox.to_watcher.send(("call", name, arguments), self._has_watcher)
        while (message := self._mailbox.to_agent.receive(self._has_watcher))[0] == "command":
            self._commands.append(message)
        _, result, error = message
        if error is not None:
            raise OSError(*error)
        return result

    def _has_watcher(self) -> bool:
        try:
            return bool(self._mailbox.watcher) and posix.getsid(self._mailbox.watcher) >= 0
        except OSError:
            return False


def _status() -> bytes:
    descriptor = _open("/proc/self/status", posix.O_RDONLY)
    try:
        return _read(descriptor, 4096)
    finally:
        _close(descriptor)


class _ForkWarningFilter:
    """Hides Python's warning of a fork in a process with threads, when the only other thread is ours.

    It is among the warning filters only during a fork. Some releases warn before the parent's hooks run,
    and some after.
    """

    def __init__(self, has_no_other_thread: Callable[[], bool]) -> None:
        self._has_no_other_thread, self._entry = (
            has_no_other_thread,
            ("ignore", self, DeprecationWarning, None, 0),
        )
        self._filters: list[Any] = []

    def install(self) -> None:
        posix.register_at_fork(
            before=self._add, after_in_parent=self._after_fork_in_parent, after_in_child=self._remove
        )

    def match(self, message: str) -> bool:
        """Python calls this as it would a filter's regular expression."""
        is_ours = "use of fork" in message and self._has_no_other_thread()
        if is_ours:
            self._remove()
        return is_ours

    def _add(self) -> None:
        self._remove()
        caller = sys._getframe().f_back
        if caller is None or caller.f_globals.get("__name__") != "subprocess":  # Its forks never warn.
            self._filters = getattr(sys.modules.get("warnings"), "filters", sys.modules["_warnings"].filters)
            self._filters.insert(0, self._entry)

    def _after_fork_in_parent(self) -> None:
        if not self._has_no_other_thread():
            self._remove()

    def _remove(self) -> None:
        if self._entry in self._filters:
            self._filters.remove(self._entry)
