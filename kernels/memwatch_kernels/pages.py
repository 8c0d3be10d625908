"""The page size of the KV pool. It has its own module so that the scheduler can import it without torch."""

PAGE_TOKENS = 16
#: The page that is never given to a request. Padding writes to it, and unused page table entries point at it.
NULL_PAGE = 0


def pages_for(tokens: int) -> int:
    """Returns the number of pages that hold `tokens` tokens."""
    return -(-tokens // PAGE_TOKENS)
