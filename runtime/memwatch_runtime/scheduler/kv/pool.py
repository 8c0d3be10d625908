"""The KV pool's bookkeeping, over layer groups that each have their own pages and retention rule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS, pages_for
from memwatch_runtime.scheduler.kv.pages import ACTIVE, CACHED, PageAllocator, PageError
from memwatch_runtime.scheduler.kv.prefix import Key, Node, PrefixTree, page_key


@dataclass(frozen=True)
class KvGroup:
    pages: int
    page_bytes: int
    #: How many tokens its layers look back over. Pages older than that are given back.
    window: int | None = None

    def first_needed(self, position: int) -> int:
        """The index of the oldest page that the token at `position` reads."""
        return 0 if self.window is None else max(0, position + 1 - self.window) // PAGE_TOKENS


@dataclass
class _Lease:
    #: For each group, a page for every `PAGE_TOKENS` positions; the null page for those given back.
    tables: list[list[int]]
    #: The pinned node of the last page in the prefix cache, and how many pages that makes.
    node: Node
    published: int


class KvPool:
    def __init__(self, groups: Sequence[KvGroup]) -> None:
        self.groups = groups
        self._tree = PrefixTree(len(groups))
        self.allocators = [
            PageAllocator(group.pages, partial(self._tree.forget, index))
            for index, group in enumerate(groups)
        ]
        self._leases: dict[int, _Lease] = {}

    @property
    def evicted_bytes(self) -> int:
        return sum(a.evictions * g.page_bytes for a, g in zip(self.allocators, self.groups, strict=True))

    def pages_by_state(self) -> dict[str, int]:
        """From the states alone, which are all that a follower has."""
        active, cached = (sum(x.states.count(state) for x in self.allocators) for state in (ACTIVE, CACHED))
        free = sum(group.pages for group in self.groups) - active - cached
        return {"kv_pages_active": active, "kv_pages_cached": cached, "kv_pages_free": free}

    def tables(self, request: int) -> list[list[int]]:
        return [table.copy() for table in self._leases[request].tables]

    def span(self, request: int) -> int:
        """How many pages' worth of tokens the request has room for."""
        return len(self._leases[request].tables[0])

    def next_page(self, request: int, tokens: Sequence[int]) -> tuple[Node, Key]:
        """The place in the prefix cache that the request will fill next."""
        return self._leases[request].node, page_key(tokens, self._leases[request].published)

    def page_after(self, prefix: list[Node], tokens: Sequence[int]) -> tuple[Node, Key]:
        return prefix[-1] if prefix else self._tree.root, page_key(tokens, len(prefix))

    def flush(self) -> None:
        """Frees every cached page."""
        for allocator in self.allocators:
            allocator.flush()

    def match(self, tokens: Sequence[int], limit: int) -> list[Node]:
        """The longest cached prefix, of at most `limit` tokens, from which every group can continue."""
        path = list(self._tree.walk(tokens, limit // PAGE_TOKENS))
        intact_from, usable = [0] * len(self.groups), 0
        for length, node in enumerate(path, 1):
            intact_from = [
                length if page == NULL_PAGE else at for page, at in zip(node.pages, intact_from, strict=True)
            ]
            needed_from = (group.first_needed(length * PAGE_TOKENS) for group in self.groups)
            if all(intact <= needed for intact, needed in zip(intact_from, needed_from, strict=True)):
                usable = length
        return path[:usable]

    def has_room(self, prefix: list[Node], length: int, chunk: int, promised: int) -> bool:
        """Whether a new request could compute all its tokens in chunks, and leave `promised` pages."""
        start, most = len(prefix) * PAGE_TOKENS, max(group.pages for group in self.groups)
        for index, (group, allocator) in enumerate(zip(self.groups, self.allocators, strict=True)):
            shared = prefix[group.first_needed(start) :]
            # A cached page counts as available only until someone holds it.
            revived = sum(allocator.states[node.pages[index]] == CACHED for node in shared)
            needed = revived + pages_for(length) - len(prefix)
            if group.window is not None:
                needed = min(needed, pages_for(group.window + chunk) + 1)
            # A group with fewer pages than the others has enough for any batch.
            if needed + promised * (group.pages == most) > allocator.available:
                return False
        return True

    def open(self, request: int, prefix: list[Node]) -> None:
        if request in self._leases:
            raise PageError(f"request {request} already holds pages")
        tables = []
        for index, (group, allocator) in enumerate(zip(self.groups, self.allocators, strict=True)):
            first = group.first_needed(len(prefix) * PAGE_TOKENS)
            tables.append([NULL_PAGE] * first + [node.pages[index] for node in prefix[first:]])
            for page in tables[-1][first:]:
                allocator.share(page, request)
        node = prefix[-1] if prefix else self._tree.root
        node.pins += 1
        self._leases[request] = _Lease(tables, node, len(prefix))

    def extend(self, request: int, length: int) -> bool:
        """Makes room for `length` tokens in every group, or in none."""
        tables = self._leases[request].tables
        missing = pages_for(length) - len(tables[0])
        if any(allocator.available < missing for allocator in self.allocators):
            return False
        for table, allocator in zip(tables, self.allocators, strict=True):
            table += [allocator.take(request) for _ in range(missing)]
        return True

    def commit(self, request: int, tokens: Sequence[int], computed: int) -> None:
        """After a step: shares the pages that it filled, and gives back those behind a window."""
        lease = self._leases[request]
        while lease.published < computed // PAGE_TOKENS:
            self._publish_next(request, lease, tokens)
        for group, allocator, table in zip(self.groups, self.allocators, lease.tables, strict=True):
            index = group.first_needed(computed) - 1
            while index >= 0 and table[index] != NULL_PAGE:
                allocator.release(table[index], request)
                table[index] = NULL_PAGE
                index -= 1

    def close(self, request: int) -> int:
        """Releases all that a request holds, and returns its size in bytes."""
        if request not in self._leases:
            raise PageError(f"double free: request {request} holds no pages")
        lease, released = self._leases.pop(request), 0
        for group, allocator, table in zip(self.groups, self.allocators, lease.tables, strict=True):
            # Last first, so that a prefix is evicted only after everything that continues it.
            for page in filter(None, reversed(table)):
                allocator.release(page, request)
                released += group.page_bytes
        self._tree.unpin(lease.node)
        return released

    def check(self, running: int) -> None:
        """The cheap audit, for every step."""
        for allocator in self.allocators:
            allocator.check_count()
            if not running and allocator.available != allocator.capacity:
                raise PageError(f"{allocator.states.count(ACTIVE)} pages are held, but nothing is running")
        if len(self._leases) != running:
            raise PageError(f"requests {sorted(self._leases)} hold pages, but {running} are running")

    def audit(self) -> None:
        """The full audit: its time grows with the pool."""
        for index, allocator in enumerate(self.allocators):
            holders = defaultdict(set)
            for request, lease in self._leases.items():
                for page in filter(None, lease.tables[index]):
                    holders[page].add(request)
            allocator.audit(holders, self._tree.reachable_pages(index))

    def _publish_next(self, request: int, lease: _Lease, tokens: Sequence[int]) -> None:
        lease.node = node = self._tree.descend(lease.node, page_key(tokens, lease.published))
        for index, (allocator, table) in enumerate(zip(self.allocators, lease.tables, strict=True)):
            ours, theirs = table[lease.published], node.pages[index]
            if theirs == NULL_PAGE:
                self._tree.attach(node, index, ours)
                allocator.publish(ours)
            else:  # Another request computed the same tokens first. One copy is enough.
                allocator.share(theirs, request)
                allocator.release(ours, request)
                table[lease.published] = theirs
        lease.published += 1
