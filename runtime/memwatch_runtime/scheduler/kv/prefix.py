"""The prefix cache: a radix tree with one page of tokens on each edge."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS

Key = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    #: The tokens themselves, not a hash of them, so two prompts can never be confused.
    key: Key
    #: For each layer group, the page with this node's KV, or the null page once it is evicted.
    pages: list[int]
    children: dict[Key, "Node"] = field(default_factory=dict)
    #: Running requests that will add their next page below this node.
    pins: int = 0


def page_key(tokens: Sequence[int], index: int) -> Key:
    return tuple(tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])


class PrefixTree:
    """Knows which pages hold which tokens. The allocators decide what to evict."""

    def __init__(self, groups: int) -> None:
        self.root = Node(None, (), [NULL_PAGE] * groups)
        self._nodes: list[dict[int, Node]] = [{} for _ in range(groups)]

    def walk(self, tokens: Sequence[int], pages: int) -> Iterator[Node]:
        """The nodes of up to `pages` leading pages of `tokens`."""
        node = self.root
        for index in range(pages):
            if (child := node.children.get(page_key(tokens, index))) is None:
                return
            yield (node := child)

    def descend(self, node: Node, key: Key) -> Node:
        """Moves a request's pin to the child for `key`, which is created if need be."""
        if key not in node.children:
            node.children[key] = Node(node, key, [NULL_PAGE] * len(self._nodes))
        child = node.children[key]
        child.pins += 1
        node.pins -= 1
        return child

    def unpin(self, node: Node) -> None:
        node.pins -= 1
        self._prune(node)

    def attach(self, node: Node, group: int, page: int) -> None:
        node.pages[group] = page
        self._nodes[group][page] = node

    def forget(self, group: int, page: int) -> None:
        node = self._nodes[group].pop(page)
        node.pages[group] = NULL_PAGE
        self._prune(node)

    def reachable_pages(self, group: int) -> set[int]:
        pages, stack = set(), [self.root]
        while stack:
            node = stack.pop()
            pages.add(node.pages[group])
            stack += node.children.values()
        return pages - {NULL_PAGE}

    def _prune(self, node: Node) -> None:
        while node.parent is not None and not (node.pins or node.children or any(node.pages)):
            del node.parent.children[node.key]
            node = node.parent
