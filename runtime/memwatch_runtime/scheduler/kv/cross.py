"""The pages of cross-attention KV, which belong to images and not to requests."""

from collections.abc import Set

from memwatch_kernels.pages import NULL_PAGE, pages_for
from memwatch_runtime.scheduler.kv.pages import ACTIVE, CACHED, FREE, PageError

#: The ledger's name for each state.
OWNERS = ("kv/cross/free", "kv/cross/active", "kv/cross/cached")


class CrossPages:
    """Allocates cross-attention pages to images. `EncoderCacheManager` decides which images to keep."""

    def __init__(self, capacity: int) -> None:
        #: Each page's state, by page number, for the ledger. Page 0 is the null page.
        self.states = bytearray(capacity + 1)
        #: Each image's pages, by the image's key.
        self.tables: dict[bytes, list[int]] = {}
        self._free = list(range(capacity, NULL_PAGE, -1))
        self._active: set[bytes] = set()

    def take(self, image: bytes, keys: int) -> None:
        """Allocates pages for an image with that many keys."""
        if image in self.tables or pages_for(keys) > len(self._free):
            raise PageError(
                f"an image was granted cross-attention pages twice, or more than {len(self._free)}"
            )
        self.tables[image] = [self._free.pop() for _ in range(pages_for(keys))]
        self._mark(image, CACHED)

    def release(self, image: bytes) -> None:
        self._mark(image, FREE)
        self._active.discard(image)
        self._free += reversed(self.tables.pop(image))

    def set_active(self, images: Set[bytes]) -> None:
        """Marks the pages of these images, which running requests use, as active, and the rest as cached."""
        active = self.tables.keys() & images
        for image in active ^ self._active:
            self._mark(image, ACTIVE if image in active else CACHED)
        self._active = active

    def _mark(self, image: bytes, state: int) -> None:
        for page in self.tables[image]:
            self.states[page] = state
