"""The unit of the KV pool. Apart from the kernels, so that schedulers can import it without torch."""

PAGE_TOKENS = 16
#: Never given to a request. Padding writes to it, and unused page table entries point at it.
NULL_PAGE = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
