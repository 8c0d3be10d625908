"""How large the KV pool is."""

from memwatch.errors import MemwatchError
from memwatch.units import format_bytes
from memwatch_kernels.pages import PAGE_TOKENS, pages_for
from memwatch_runtime.devices.base import Defaults


def pool_pages(
    asked_tokens: int | None,
    page_bytes: int,
    available: int,
    context: int,
    max_running: int,
    defaults: Defaults,
) -> int:
    """`page_bytes` is one page of every layer group together."""
    if asked_tokens is not None:
        pages = pages_for(asked_tokens)
        if pages * page_bytes > available:
            room = available // page_bytes * PAGE_TOKENS
            raise MemwatchError(
                f"--max-total-tokens {asked_tokens} needs {format_bytes(pages * page_bytes)} of KV, but only "
                f"{format_bytes(available)} is available: room for {room} tokens"
            )
        return pages
    pages = min(int(available * defaults.kv_share) // page_bytes, max_running * pages_for(context))
    if defaults.kv_bytes is not None:
        pages = min(pages, max(defaults.kv_bytes // page_bytes, pages_for(context)))
    if pages < 1:
        raise MemwatchError(
            f"only {format_bytes(available)} is left after the weights, too little for any KV"
        )
    return pages
