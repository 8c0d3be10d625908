"""Loads a request's images. Each is kept as its file, and is made into pixels only when a worker asks."""

from __future__ import annotations

import asyncio
import hashlib
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from PIL import Image

from memwatch import MemwatchError
from memwatch_runtime.budget.frontend import IMAGES, MAX_PIXELS, decoding_bytes
from memwatch_runtime.frontend.buffers import Lease
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.images.decode import decode, longest_side
from memwatch_runtime.frontend.images.sources import ImageSources

if TYPE_CHECKING:  # It imports torch, which the front end of a text model does without.
    from memwatch_models.vision.base import ImageLayout, VisionFamily

# Two pools have this many threads each, so that pixels for a worker never queue behind new arrivals.
# A thread has one decoded image at a time.
_THREADS = 2
# A fetched file is not counted in any body's size, so only this many requests may fetch at once.
_FETCHING_REQUESTS = 4
# An image is hashed this many rows at a time, which spares a copy of the whole.
_HASHED_ROWS = 256


@dataclass(frozen=True, eq=False)
class RequestImage:
    """An image of an open request, which has been checked and hashed."""

    file: bytes
    #: The SHA-256 of its size and pixels, so the same pixels in another format are the same image.
    key: bytes
    layout: ImageLayout
    #: Decodes the file again, and returns the bytes that the encoder takes.
    pixels: Callable[[], Awaitable[bytes]]


class _DecodingLimit:
    """Admits threads in order, while their images together need no more memory than the largest may."""

    def __init__(self, image_bytes: int) -> None:
        self._image_bytes, self._room = image_bytes, decoding_bytes(MAX_PIXELS, image_bytes)
        self._turn, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, file: bytes) -> Iterator[None]:
        size = decoding_bytes(longest_side(file) ** 2, self._image_bytes)  # It may be padded to a square.
        with self._turn, self._freed:
            self._freed.wait_for(lambda: size <= self._room)
            self._room -= size
        try:
            yield
        finally:
            with self._freed:
                self._room += size
                self._freed.notify()


class ImageLoader:
    """Reads, checks and hashes images, and prepares their pixels, on threads of its own."""

    def __init__(self, family: VisionFamily, sources: ImageSources) -> None:
        #: The text that this family puts before a chat.
        self.preamble = family.preamble
        self._family, self._sources = family, sources
        self._examining = ThreadPoolExecutor(_THREADS, "examine")
        self._preparing = ThreadPoolExecutor(_THREADS, "pixels")
        self._fetching = asyncio.Semaphore(_FETCHING_REQUESTS)
        self._decoding = _DecodingLimit(family.bounds().image_bytes)
        self._layout = lru_cache(maxsize=64)(self._lay_out)

    async def load(self, sources: Collection[str], lease: Lease) -> dict[str, RequestImage]:
        """Returns one request's images by their sources, and counts their files against the lease."""
        images, run = {}, asyncio.get_running_loop().run_in_executor
        async with self._fetching if any(map(self._sources.is_remote, sources)) else nullcontext():
            for source in sources:
                if self._sources.is_remote(source):
                    file = await self._sources.fetch(source)
                else:
                    file = await run(self._examining, self._sources.read, source)
                lease.take(IMAGES, len(file))
                images[source] = await run(self._examining, self._examine, file)
        return images

    def warm_up(self) -> None:
        """Runs the image processor once, so that its imports and its faults come at start-up."""
        Image.init()
        try:
            self._layout((64, 64))
        except ApiError as error:
            raise MemwatchError(
                f"the image processor does not suit config.json: {error.__cause__}"
            ) from error

    def _examine(self, file: bytes) -> RequestImage:
        def pixels() -> Awaitable[bytes]:
            return asyncio.wrap_future(self._preparing.submit(self._pixels, file))

        with self._decoding.holding(file):
            size, key = _size_and_key(decode(file))
            return RequestImage(file, key, self._layout(size), pixels)

    def _lay_out(self, size: tuple[int, int]) -> ImageLayout:
        """Finds a size's layout by processing a blank image, since the processor's estimate can be off."""
        try:
            return self._family.process(Image.new("RGB", size), resample=Image.Resampling.NEAREST)[0]
        except ValueError as error:
            raise ApiError(
                400, f"the model cannot take an image of {size[0]} by {size[1]}: {error}"
            ) from error

    def _pixels(self, file: bytes) -> bytes:
        try:
            with self._decoding.holding(file):
                return self._family.process(decode(file))[1].tobytes()
        except Exception as error:  # The worker is waiting, so its requests must be told.
            raise ApiError(500, f"the image could not be prepared: {type(error).__name__}") from error


def _size_and_key(image: Image.Image) -> tuple[tuple[int, int], bytes]:
    digest = hashlib.sha256(b"%d %d " % image.size)
    for top in range(0, image.height, _HASHED_ROWS):
        digest.update(image.crop((0, top, image.width, min(image.height, top + _HASHED_ROWS))).tobytes())
    return image.size, digest.digest()
