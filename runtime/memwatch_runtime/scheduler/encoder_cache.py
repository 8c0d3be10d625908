"""Decides which image is encoded next, and what the vision cache keeps. Integers only, on the leader."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from memwatch_runtime.ipc.messages import EncoderStep, ImageRef, Wait
from memwatch_runtime.scheduler.kv.cross import CrossPages
from memwatch_runtime.scheduler.recovery import StepLimits

# The leader holds the pixels of at most this many images. Two, so that one is prepared while one is encoded.
_PIXELS_AT_ONCE = 2


@dataclass
class _Entry:
    image: ImageRef
    has_pixels: bool = False
    encoded: int = 0
    asked_at: float = field(default_factory=time.monotonic)

    @property
    def ready(self) -> bool:
        return self.encoded == self.image.tiles


@dataclass
class ImageWork:
    forget: list[bytes] = field(default_factory=list)
    #: Images whose pixels must be asked for.
    fetch: list[bytes] = field(default_factory=list)
    encode: EncoderStep | None = None


class EncoderCacheManager:
    def __init__(self, capacity: int = 0, tiles_per_step: int = 1, cross: CrossPages | None = None) -> None:
        """`capacity` is in embeddings. An image has its room from the moment it is asked for.

        With `cross`, all images are of one size, and are kept there as keys and values.
        """
        self.capacity, self.tiles_per_step, self.cross = capacity, tiles_per_step, cross
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # Least recently used first.
        self._unready: dict[bytes, _Entry] = {}
        self._used = 0

    def is_ready(self, key: bytes) -> bool:
        return key in self._entries and key not in self._unready

    def could_hold(self, images: Iterable[ImageRef]) -> bool:
        return sum({image.key: image.rows for image in images}.values()) <= self.capacity

    def awaited(self, key: bytes) -> Wait:
        """What a request that needs this image is waiting for."""
        if key in self._unready:
            return "the encoder" if self._unready[key].has_pixels else "pixels"
        return "the encoder" if len(self._unready) >= _PIXELS_AT_ONCE else "the vision cache"

    def asked_at(self, key: bytes) -> float:
        return self._entries[key].asked_at

    def arrived(self, key: bytes) -> bool:
        """Returns whether these pixels are wanted."""
        wanted = key in self._unready and not self._unready[key].has_pixels
        if wanted:
            self._unready[key].has_pixels = True
        return wanted

    def withdraw(self, key: bytes) -> None:
        """Its pixels will not come. They are asked for again if another request needs them."""
        if key in self._unready and not self._unready[key].has_pixels:
            self._drop(key)

    def plan(self, needed: list[ImageRef], in_use: Iterable[bytes], limits: StepLimits) -> ImageWork:
        """`needed` is what each running request awaits or attends to, oldest first; this step reads `in_use`.

        Neither is evicted. That cannot deadlock: an image that has room is encoded, its request then
        passes it, and it is no longer needed. With cross-attention, only requests that all fit are running.
        """
        kept = {image.key for image in needed} | set(in_use)
        work = ImageWork(
            [key for key in (self._entries if limits.relieve else self._unready) if key not in kept]
        )
        for key in work.forget:
            self._drop(key)
        for key in kept & self._entries.keys():
            self._entries.move_to_end(key)
        for image in needed:
            if image.key not in self._entries:
                if len(self._unready) >= _PIXELS_AT_ONCE or not self._make_room(image.rows, kept, work):
                    break
                self._entries[image.key] = self._unready[image.key] = _Entry(image)
                self._used += image.rows
                work.fetch.append(image.key)
                if self.cross:
                    self.cross.take(image.key, image.rows)
        if self.cross:
            self.cross.activate(kept)
        if entry := next((entry for entry in self._unready.values() if entry.has_pixels), None):
            count = min(limits.image_tiles or self.tiles_per_step, entry.image.tiles - entry.encoded)
            work.encode = EncoderStep(
                entry.image, entry.encoded, count, self.cross.tables[entry.image.key] if self.cross else []
            )
            entry.encoded += work.encode.count
            if entry.ready:
                del self._unready[entry.image.key]
        return work

    def rewind(self, work: EncoderStep) -> None:
        """These pieces were not encoded after all. The image keeps its place at the front."""
        entry = self._entries[work.image.key]
        entry.encoded = work.first
        self._unready = {work.image.key: entry} | self._unready

    def clear(self) -> list[bytes]:
        keys = list(self._entries)
        for key in keys:
            self._drop(key)
        return keys

    def _make_room(self, size: int, kept: set[bytes], work: ImageWork) -> bool:
        if size + sum(self._entries[key].image.rows for key in kept & self._entries.keys()) > self.capacity:
            return False
        while self._used + size > self.capacity:  # The kept ones have just been moved to the end.
            work.forget.append(next(iter(self._entries)))
            self._drop(work.forget[-1])
        return True

    def _drop(self, key: bytes) -> None:
        self._used -= self._entries.pop(key).image.rows
        if self.cross:
            self.cross.release(key)
        self._unready.pop(key, None)
