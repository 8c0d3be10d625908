"""A thread that Python knows nothing of until it is needed, and that takes no malloc arena.

Until its semaphore is posted it runs only the C library's code, so it needs neither the GIL nor memory. The
agent has no C code of its own, so the thread's steps are a chain of `makecontext` contexts, one call in each.
"""

from __future__ import annotations

import _thread
import posix
from _struct import pack

from memwatch.injection.native import Memory, Semaphore, address_of, function, sem_wait

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_PAGE, _CONTEXT_BYTES, _STEP_STACK_BYTES = 64 << 10, 4608, 64 << 10
#: The program's finalizers may run on this stack too. The C library keeps its own data in the top.
_STACK_BYTES, _TOP_BYTES = 3 << 20, 512 << 10
#: Offsets in the thread's page of data, after its semaphores, attributes and saved signal mask.
_HANDLE, _DL_INFO, _CONTEXTS = 384, 448, 512
_SIG_SETMASK, _GIL_WAS_UNLOCKED = 2, 1
#: Where glibc's `malloc_state` has its link to the next arena, since version 2.27.
_NEXT_ARENA = 2160
_STEPS = ("sem_wait", "PyGILState_Ensure", "PyObject_CallObject", "PyGILState_Release", "sem_post")
_IS_NATIVE = posix.uname().machine in ("x86_64", "aarch64") and all(
    map(address_of, ("gnu_get_libc_version", "makecontext", *_STEPS))
)

_sigmask, _self = function("pthread_sigmask", 3), function("pthread_self", 0, wide=True)
_ALL_SIGNALS = b"\xff" * 128
if _IS_NATIVE:
    _getcontext, _makecontext = function("getcontext", 1), function("makecontext", 5)
    _create, _SETCONTEXT = function("pthread_create", 4), address_of("setcontext")
    _ADDRESSES = {name: address_of(name) for name in (*_STEPS, "pthread_exit")}


class DormantThread:
    """Waits for `signal`, and then takes items from `work` until one is true.

    If `work` does its waiting in C, the thread has no Python frame while it waits. A forked child calls
    `start` again on the object that it has inherited.
    """

    def __init__(self, signal: Semaphore, work: Iterator[bool]) -> None:
        self._signal, self._arguments = signal, (work,)
        self._data = data = Memory.map(_PAGE)
        self._gate, self._never = Semaphore(data.address), Semaphore(data.address + 64)
        self._attributes, self._mask = data.address + 128, data.address + 256
        if _IS_NATIVE:
            self._stack = Memory.map(_STACK_BYTES)
            function("mprotect", 3)(self._stack.address, _PAGE, 0)
            function("pthread_attr_init", 1)(self._attributes)
            function("pthread_attr_setstack", 3)(self._attributes, self._stack.address, _STACK_BYTES)
            self._arena = self._find_main_arena()
            #: The part of each step's stack that leads to the next step, and its bytes before any step has
            #: run.
            self._links: list[memoryview] = []
            self._unused_links: bytes | None = None

    def start(self) -> None:
        self._gate.reset(1)
        # A thread inherits its mask, and ours must take no signal that is meant for the program.
        _sigmask(_SIG_SETMASK, _ALL_SIGNALS, self._mask)
        try:
            if _IS_NATIVE:
                self._start_native()
            else:
                _thread.start_new_thread(self._run_in_python, ())
        finally:
            _sigmask(_SIG_SETMASK, self._mask, 0)

    def lock_out(self, seconds: float) -> bool:
        """Keeps the thread out of the interpreter for good. Returns False if it is still at work."""
        return self._gate.wait(seconds, keep_gil=not seconds)

    def _run_in_python(self) -> None:
        sem_wait(self._signal.address)
        sem_wait(self._gate.address)
        any(*self._arguments)
        self._gate.post()
        sem_wait(self._never.address)

    def _start_native(self) -> None:
        if b"".join(self._links) != self._unused_links:  # Otherwise the parent's chain will do.
            self._make_chain()
        if _create(
            self._data.address + _HANDLE, self._attributes, _SETCONTEXT, self._data.address + _CONTEXTS
        ):
            raise OSError("the agent's thread cannot be created")
        if self._arena is not None:
            offset, arena = self._arena
            self._stack.put(self._data.word(_HANDLE) + offset - self._stack.address, arena)

    def _make_chain(self) -> None:
        steps = [
            ("sem_wait", self._signal.address, 0),
            ("sem_wait", self._gate.address, 0),
            ("PyGILState_Ensure", 0, 0),
            ("PyObject_CallObject", id(any), id(self._arguments)),
            ("PyGILState_Release", _GIL_WAS_UNLOCKED, 0),
            ("sem_post", self._gate.address, 0),
            ("sem_wait", self._never.address, 0),
            ("pthread_exit", 0, 0),  # The end of a chain would end the process.
        ]
        small, self._links = _STACK_BYTES - _TOP_BYTES - len(steps) * _STEP_STACK_BYTES, []
        for index, (name, first, second) in enumerate(steps):
            offset = _CONTEXTS + index * _CONTEXT_BYTES
            context = self._data.address + offset
            low, size = small + index * _STEP_STACK_BYTES, _STEP_STACK_BYTES
            if name == "PyObject_CallObject":
                low, size = _PAGE, small - _PAGE
            _getcontext(context)
            # These are `uc_link` and `uc_stack`.
            self._data.put(
                offset + 8, pack("PPiN", context + _CONTEXT_BYTES, self._stack.address + low, 0, size)
            )
            _makecontext(context, _ADDRESSES[name], 2, first, second)
            self._links.append(self._stack.bytes[low + size - 24 : low + size])
        self._unused_links = b"".join(self._links)

    def _find_main_arena(self) -> tuple[int, bytes] | None:
        """Returns the offset of a thread's arena pointer from its `pthread_t`, and the main arena's address.

        A thread's first malloc would reserve 64 MiB for a new arena, which counts against RLIMIT_AS. glibc's
        only setting against that affects all threads for good. So our thread is given the main arena, as
        glibc does when it runs out of arenas. The pointer is recognised as the one thread-local pointer into
        glibc's own data whose link leads back to itself. If none is found, the thread gets an arena of its
        own.
        """
        locate, in_glibc = function("dladdr", 2), address_of("gnu_get_libc_version")

        def library(address: int) -> int:
            return self._data.word(_DL_INFO + 8) if locate(address, self._data.address + _DL_INFO) else 0

        near_errno = Memory(function("__errno_location", 0, wide=True)() // 8 * 8 - 64, 192)
        for offset in range(0, near_errno.size, 8):
            arena = near_errno.word(offset)
            if (
                0 < arena - in_glibc < 8 << 20
                and library(arena + _NEXT_ARENA) == library(in_glibc)
                and Memory(arena + _NEXT_ARENA, 8).word() == arena
            ):
                return near_errno.address + offset - _self(), pack("P", arena)
        return None
