"""Chooses the replica for each request."""

from collections import OrderedDict
from collections.abc import Sequence

from memwatch_kernels.pages import PAGE_TOKENS
from memwatch_runtime.ipc.messages import Prompt

# A replica that has most of the prompt may be this many requests busier than the idlest.
_SLACK = 2


class Router:
    """Picks the least busy replica, unless another probably has most of the prompt in its prefix cache.

    It remembers the pages that it sent each replica, up to the size of its pool. A wrong guess only costs
    time.
    """

    def __init__(self, pool_tokens: Sequence[int]) -> None:
        self._capacities = [tokens // PAGE_TOKENS for tokens in pool_tokens]
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in pool_tokens]

    def choose(self, prompt: Prompt, loads: Sequence[int]) -> int:
        """Returns a replica's index, given how many open requests each replica has."""
        if len(self._sent) == 1:
            return 0
        pages = _page_hashes(prompt)
        cached = [
            next((i for i, page in enumerate(pages) if page not in sent), len(pages)) for sent in self._sent
        ]
        # Every chat shares its first lines, so a prefix counts only if it is most of the prompt.
        gain = [count if 2 * count > len(pages) else 0 for count in cached]
        candidates = [replica for replica, load in enumerate(loads) if load <= min(loads) + _SLACK]
        chosen = min(
            candidates, key=lambda replica: (-gain[replica], loads[replica], len(self._sent[replica]))
        )
        sent = self._sent[chosen]
        for page in reversed(pages):
            sent[page] = None
            sent.move_to_end(page)
        while len(sent) > self._capacities[chosen]:
            sent.popitem(last=False)
        return chosen

    def forget(self) -> None:
        """Forgets every prefix. Call it when the replicas' caches are emptied."""
        for sent in self._sent:
            sent.clear()


def _page_hashes(prompt: Prompt) -> list[int]:
    """Returns a hash for each full page of the prompt, which covers that page and all before it."""
    images = {image.slots[0] // PAGE_TOKENS: image.key for image in prompt.images}
    hashes = [0]
    for page in range(len(prompt.tokens) // PAGE_TOKENS):
        tokens = prompt.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
        hashes.append(hash((hashes[-1], images.get(page), *tokens)))
    return hashes[1:]
