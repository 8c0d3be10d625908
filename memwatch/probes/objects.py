"""Lists every live Python object, in a tree of shortest paths from the roots that keep it alive.

It follows references, and not the collector's lists, so it also sees what `gc.freeze()` hides.
"""

from __future__ import annotations

import gc
import inspect
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, islice, starmap
from operator import is_not
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from memwatch.errors import NoRoomError
from memwatch.probes.payloads import Payload, Payloads
from memwatch.probes.tensors import tensor_types

#: The kinds of root.
MODULE, FRAME, NATIVE, CYCLE, PROFILER = "module", "frame", "native", "cycle", "profiler"


@dataclass(eq=False)
class Root:
    """The top of a path: a module, a running function, native code, a cycle, or the profiler itself."""

    kind: str
    name: str
    #: The objects that it holds: by name where they have one, and otherwise in a list.
    named: dict[str, Any] = field(default_factory=dict)
    unnamed: list[Any] = field(default_factory=list)


class Tally(NamedTuple):
    """An `ObjectTree` reduced to numbers, which keep no object alive."""

    #: A hash of each object's address and type, which is the same in a later tree.
    identities: array[int]
    sizes: array[int]
    parents: array[int]


class ObjectTree:
    """All live objects, numbered so that each follows its parent and a parent's children are consecutive.

    The tree keeps every object alive, itself included, so `close` it as soon as possible.
    """

    def __init__(self, profiler: Iterable[object], most_objects: int, *, thaw: bool = False) -> None:
        """Walks the heap. What only the `profiler` objects hold goes under a root of its own.

        With `thaw`, it also finds frozen garbage. Raises `NoRoomError` on finding more than `most_objects`.
        """
        self._most_objects = most_objects
        if thaw:
            gc.unfreeze()
        tracked = tracked_objects(partial(is_not, tuple))  # This must precede the tree's own lists.
        if thaw:
            gc.freeze()
        self.objects: list[Any] = []
        self.parents, self.sizes, self.first_children = array("q"), array("q"), array("q")
        self.payloads: dict[int, Payload] = {}
        self._readers: dict[type, Callable[[Any], Payload] | None] = {}
        self._finder = Payloads()
        own = Root(PROFILER, "memwatch", unnamed=[*profiler])
        withheld = set(map(id, own.unnamed))
        self._seen = {id(self), id(vars(self)), id(tracked), id(sys.modules), *withheld}
        try:
            self._grow([*self._modules(own), *_frames(own)])
            self._seen -= withheld
            self._grow([own])
            self._grow_unreachable([x for x in tracked if id(x) not in self._seen])
        except BaseException:
            self.close()
            raise
        finally:
            tracked.clear()  # The list contains itself.
        del self._seen, self._finder

    def close(self) -> None:
        vars(self).clear()

    def children(self, index: int, most: int = sys.maxsize) -> range:
        first = end = self.first_children[index]
        while end < min(len(self.parents), first + most) and self.parents[end] == index:
            end += 1
        return range(first, end)

    def held_by(self, index: int) -> set[int]:
        """Returns the keys of all that an object refers to, including the children of other parents."""
        each = self.objects[index]
        if type(each) is Root:
            return set(map(id, [*each.named.values(), *each.unnamed]))
        held = gc.get_referents(each) + (list(dict.keys(each)) if issubclass(type(each), dict) else [])
        keys = set(map(id, held))
        if type(each).__dictoffset__:  # Its attributes move into a dictionary when that is first asked for.
            keys.update(id(value) for names in held if type(names) is dict for value in list(names.values()))
        # The reader is a fresh one, since this tree's has counted each storage only once.
        if index in self.payloads and (read := Payloads().reader(type(each))):
            with suppress(Exception):
                payload = read(each)
                keys.update(map(id, payload.references), map(hash, payload.storages))
        return keys

    def key_of(self, index: int, identity: int) -> int:
        """Returns the key by which `held_by` lists an entry of the tally, which is an object or a storage."""
        return id(self.objects[index]) if index < len(self.objects) else identity

    def path(self, index: int) -> list[int]:
        """Returns the indices from an object's root down to the object."""
        path = [index]
        while self.parents[path[-1]] >= 0:
            path.append(self.parents[path[-1]])
        return path[::-1]

    def tally(self) -> Tally:
        """Returns the tree as numbers. Storages come last, each beneath the first tensor that holds it."""
        places = [hash((x.kind, x.name)) if type(x) is Root else id(x) for x in self.objects]
        identities = array("q", map(hash, zip(places, map(id, map(type, self.objects)), strict=True)))
        tally = Tally(identities, array("q", self.sizes), array("q", self.parents))
        for index, payload in self.payloads.items():
            for storage in payload.storages:
                tally.sizes[index] -= storage.end - storage.start
                for column, value in zip(
                    tally, (hash(storage), storage.end - storage.start, index), strict=True
                ):
                    column.append(value)
        return tally

    def _modules(self, own: Root) -> Iterator[Root]:
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), ModuleType):
                names = ModuleType.__getattribute__(module, "__dict__")  # A lazy module would load itself.
                if id(names) not in self._seen:
                    self._seen |= {id(module), id(names)}
                    if _is_profiler(name):
                        own.unnamed += names.values()
                    else:
                        yield Root(MODULE, name, dict(names))

    def _grow(self, roots: list[Root]) -> None:
        """Adds the roots and all that they reach, breadth first. The loop may run for a million objects."""
        objects, parents, sizes, firsts = self.objects, self.parents, self.sizes, self.first_children
        seen, readers, referents, size_of = self._seen, self._readers, gc.get_referents, sys.getsizeof
        first = len(objects)
        if not roots:
            return
        objects += roots
        parents.extend([-1] * len(roots))
        # The list grows while it is iterated over.
        for index, each in enumerate(islice(objects, first, None), first):
            if (kind := type(each)) is str or kind is int or kind is bytes:
                # These common types refer to nothing, and have no header for `getsizeof` to add.
                sizes.append(each.__sizeof__())
                firsts.append(len(objects))
                continue
            if kind not in readers:
                readers[kind] = self._finder.reader(kind)
            children, size = [*each.named.values(), *each.unnamed] if kind is Root else referents(each), 0
            if issubclass(kind, dict):  # The collector passes over keys that are strings.
                children += dict.keys(each)
            try:
                if (read := readers[kind]) is None:
                    size = size_of(each)
                else:
                    payload = self.payloads[index] = read(each)
                    children += payload.references
                    size = payload.size + (size_of(each) if kind.__name__ != "UntypedStorage" else 0)
            except Exception:  # The program's own `__sizeof__` or tensor subclass ran.
                size = object.__sizeof__(each)
            sizes.append(size)
            firsts.append(count := len(objects))
            if count + len(children) > self._most_objects:
                raise NoRoomError(f"there is room to count only {self._most_objects:,} objects")
            for child in children:
                if (address := id(child)) not in seen:
                    seen.add(address)
                    objects.append(child)
                    parents.append(index)

    def _grow_unreachable(self, rest: list[Any]) -> None:
        """Adds what no root reaches. Native code holds what has no referrer, and the rest is cycles."""
        # PyTorch keeps the Python object of each storage that was ever looked at, as this tree does.
        rest = [x for x in rest if type(x).__name__ != "UntypedStorage"]
        referred = set(map(id, gc.get_referents(*rest)))
        for kind, found in ((NATIVE, [x for x in rest if id(x) not in referred]), (CYCLE, rest)):
            # Instances go first: they name a cycle better than their dictionaries and lists do.
            for builtin in (False, True):
                roots: dict[str, Root] = {}
                for each in found:
                    if id(each) not in self._seen and (type(each).__module__ == "builtins") == builtin:
                        name = f"{type(each).__module__}.{type(each).__qualname__}".removeprefix("builtins.")
                        roots.setdefault(
                            name, Root(PROFILER if _is_profiler(name) else kind, name)
                        ).unnamed.append(each)
                self._grow(list(roots.values()))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Returns a function's local variables, without making its frame keep them alive."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    names = dict(snapshot)
    # Before Python 3.13 the frame keeps that snapshot, which would keep whatever the function later drops.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and frame.f_trace is None:
        snapshot.clear()
    return names


def _frames(own: Root) -> Iterable[Root]:
    """Returns a root for each running function. Threads that run the same function share one."""
    roots: dict[str, Root] = {}
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            module, code = str(frame.f_globals.get("__name__")), frame.f_code
            if not _is_profiler(module):
                name = f"{module}.{getattr(code, 'co_qualname', code.co_name)}()"
                root = roots.setdefault(name, Root(FRAME, name))
                for local, value in locals_of(frame).items():
                    root.named[f"{local} {len(root.named)}"] = value
            elif module != __name__:
                own.unnamed += [x for x in locals_of(frame).values() if _is_profiler(type(x).__module__)]
            frame = frame.f_back
    return roots.values()


def _is_profiler(module: object) -> bool:
    return str(module).partition(".")[0] == "memwatch"


def live_tensors() -> list[Any]:
    """Returns the tensors that the garbage collector tracks, which leaves out any that `gc.freeze()` hid."""
    return tracked_objects(types.__contains__) if (types := tensor_types()) else []


def tracked_objects(wanted: Callable[[type], bool]) -> list[Any]:
    """Returns the objects that the garbage collector tracks and whose types are `wanted`.

    It makes one call into C, since a tuple that another thread is still filling must not be shared. For the
    same reason, `wanted` must be a built-in function that refuses tuples.
    """
    every: list[Any] = []
    kept: list[Any] = []
    steps = chain(
        map(every.extend, starmap(gc.get_objects, [()])),
        map(kept.extend, [compress(every, map(wanted, map(type, every)))]),
        map(list.clear, [every]),
    )
    deque(steps, maxlen=0)
    return kept
