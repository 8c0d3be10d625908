"""Recognises each known form of memory error in a log excerpt, and parses it into a `Message`.

To support another form, add its pattern and its parser to `_FORMS`. Patterns match text that is in lower case
and has no white space.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from memwatch.analysis.oom.breakdown import MemoryBreakdown
from memwatch.analysis.oom.diagnosis import Cause, diagnose
from memwatch.explain.allocator import SIZE, device_in, read_figures, size_of
from memwatch.explain.excerpts import OVERLAP, LogExcerpt
from memwatch.ledger import HOST
from memwatch.units import GIB, KIB, format_bytes

_COUNT = re.compile(r"(total|available|evictable|protected|held|uncached)[a-z_]{0,20}(\(\))?=(\d{1,12})")


@dataclass
class Message:
    """One memory error, parsed from a log or a snapshot."""

    #: What happened, as a sentence. Messages with the same headline and situation are one failure.
    headline: str
    cause: Cause
    parts: dict[str, int] = field(default_factory=dict)
    device: str | None = None
    figures: MemoryBreakdown | None = None
    #: The engine, if only one engine writes this form.
    engine: str | None = None
    pid: int | None = None
    #: Whether it may only repeat another message that has the figures which this one lacks.
    may_be_duplicate: bool = False
    #: What the program was doing, by its traceback: "weights", "kv", "graphs" or "profile".
    during: str | None = None


def refusal(figures: MemoryBreakdown, device: str) -> Message:
    """Returns the message for a request that PyTorch's allocator refused."""
    requested = "" if figures.requested is None else f", asking for {format_bytes(figures.requested)}"
    cause, parts = diagnose(figures), figures.parts()
    is_bare = not parts and not figures.caveats and cause.kind == "out_of_memory"
    return Message(
        f"PyTorch ran out of memory{requested}.", cause, parts, device, figures, may_be_duplicate=is_bare
    )


def _allocator(text: str) -> Message:
    backend, index = text[:3] if text.startswith(("xpu", "mps")) else "cuda", device_in(text)
    return refusal(read_figures(text), backend if index is None else f"{backend}:{index}")


def _on_the_host(text: str) -> Message:
    found = re.search(rf"(?:to|unableto)allocate{SIZE}", text[:160])
    requested = size_of(found[1]) if found else None
    headline = (
        f"The host refused an allocation{'' if requested is None else f' of {format_bytes(requested)}'}."
    )
    if requested is not None and requested >= 256 * GIB:
        cause = Cause("oversized", "oversized_allocation", "Few machines have that much.", requested)
    else:
        cause = Cause(
            "host", "host_oom", "The message does not say what the host had, or who held it.", requested
        )
    return Message(headline, cause, device=HOST, may_be_duplicate=requested is None)


def _without_figures(who: str, situation: str = "library") -> Callable[[str], Message]:
    """Returns a parser for a library whose error gives no figures."""
    reason = "It allocates outside PyTorch's cache, and its error gives no sizes."
    return lambda text: Message(f"{who} ran out of memory.", Cause(situation, "out_of_memory", reason))


def _workspace(text: str) -> Message:
    needed, had = (_integer(pattern, text) for pattern in (r"withsize(\d+)", r"butonly(\d+)bytes"))
    sizes = [
        f"{verb} {format_bytes(size)}"
        for verb, size in (("needed", needed), ("had", had))
        if size is not None
    ]
    reason = (
        f"It {' and '.join(sizes) or 'is too small'}. That buffer has a fixed "
        "size, however much the GPU has free."
    )
    return Message(
        "FlashInfer's workspace overflowed.", Cause("workspace", "workspace_overflow", reason, needed)
    )


def _context_too_long(text: str) -> Message:
    length = _integer(r"maxseqlen\((\d+)", text)
    fits = _integer(r"(?:storedinkvcache\(|maximummodellengthis)(\d+)", text)
    sizes = [size_of(size) for size in re.findall(rf"\({SIZE}", text[:300])]
    reason = "KV cannot hold one request of the full context" + (f", {length:,} tokens" if length else "")
    reason += (
        f": it needs {format_bytes(sizes[0])} and has {format_bytes(sizes[1])}" if len(sizes) > 1 else ""
    )
    reason += f". It holds {fits:,} tokens." if fits else "."
    parts = (
        {"KV that there is": sizes[1], "KV that is missing": sizes[0] - sizes[1]} if len(sizes) > 1 else {}
    )
    cause = Cause("context", "kv_exhausted", reason, parts.get("KV that is missing"))
    return Message("vLLM could not start.", cause, parts, engine="vllm")


def _no_kv(engine: str, name: str) -> Callable[[str], Message]:
    cause = Cause(
        "no kv", "kv_exhausted", "Within its fraction of the device, the weights leave nothing for KV."
    )
    return lambda text: Message(f"{name} could not start.", cause, engine=engine)


def _less_free(text: str) -> Message:
    found = re.search(r"\((\d+\.?\d*)/(\d+\.?\d*)gib\)onstartup", text)
    reason, parts = "Less is free than its fraction asks for.", {}
    if found and float(found[2]):
        free, total = (size_of(f"{number}gib") for number in found.groups())
        parts = {"in use before it started": total - free, "free": free}
        reason += (
            f" Others hold {format_bytes(total - free)}, which leaves "
            f"{free * 100 // total / 100:.2f} of the device."
        )
    cause = Cause("less free", "other_process", reason, parts.get("in use before it started"))
    return Message("vLLM could not start.", cause, parts, engine="vllm")


def _unbalanced(text: str) -> Message:
    sizes = sorted(size_of(f"{x}gib") for x in re.findall(r"_memory=(\d{1,6}\.?\d{0,4})", text[:300])[:2])
    reason = "One of its GPUs has less free than another"
    reason += f": {format_bytes(sizes[0])} against {format_bytes(sizes[1])}." if len(sizes) == 2 else "."
    cause = Cause("unbalanced", "other_process", reason, sizes[1] - sizes[0] if len(sizes) == 2 else None)
    return Message("SGLang could not start.", cause, engine="sglang")


def _out_of_pages(text: str) -> Message:
    requested = _integer(r"toallocate(\d+)tokens", text)
    left = min(map(int, re.findall(r"ava(?:il|li)able[a-z_]{0,12}:(\d{1,12})", text[:500])), default=None)
    reason = "The KV pool was full; the GPU need not have been."
    if requested is not None and left is not None:
        reason += f" It wanted {requested:,} tokens, and {left:,} were left"
        reason += ", but each request needs a whole page." if left >= requested else "."
    step = next((f" in {step}" for step in ("prefill", "decode") if text.startswith(step)), "")
    return Message(f"SGLang ran out of KV{step}.", Cause("pages", "kv_exhausted", reason), engine="sglang")


def _miscount(text: str) -> Message:
    figures: dict[str, int] = {}
    for name, called, value in _COUNT.findall(text[:500]):
        # Older releases give the sum as `available_size`, and then its two parts, each through a call.
        if called or name not in figures:
            figures[name] = int(value)
    total = figures.pop("total", None)
    reason = "Its count of the KV pool's tokens does not add up. No GPU memory was lost."
    if total is not None and "available" in figures and (gap := sum(figures.values()) - total):
        how = (
            f"{-gap:,} short: some were never given back"
            if gap < 0
            else f"{gap:,} too many: some were freed twice"
        )
        reason = f"Of the KV pool's {total:,} tokens it counts {how}. No GPU memory was lost."
    return Message("SGLang stopped itself.", Cause("miscount", "kv_miscount", reason), engine="sglang")


def _killed(text: str) -> Message:
    victim = re.search(r"killedprocess(\d{1,9})\(([^)]{0,32})\)", text[:400])
    sizes = re.findall(r"(anon|file|shmem)-rss:(\d{1,12})kb", text[:600])[:3]
    names = {"anon": "its own memory", "file": "mapped files", "shmem": "shared memory"}
    parts = {names[name]: int(size) * KIB for name, size in sizes if int(size)}
    in_cgroup = text.startswith("memorycgroup")
    reason = (
        "Its cgroup, or container, reached its limit." if in_cgroup else "The whole host ran out of memory."
    )
    reason += f" It held {format_bytes(sum(parts.values()))}." if parts else ""
    headline = f"The kernel killed {victim[2] if victim else 'a process'}."
    cause = Cause("cgroup" if in_cgroup else "host", "host_oom", reason, sum(parts.values()) or None)
    return Message(
        headline, cause, parts, HOST, pid=int(victim[1]) if victim else None, may_be_duplicate=victim is None
    )


def _reported_kill(text: str) -> Message:
    cause = Cause("cgroup", "host_oom", "Its container or job reached its limit on the host's memory.")
    return Message("A process was killed.", cause, device=HOST, may_be_duplicate=True)


def _integer(pattern: str, text: str) -> int | None:
    return int(found[1][:20]) if (found := re.search(pattern, text)) else None


_FORMS: dict[str, Callable[[str], Message]] = {
    r"(?:cuda|hip|xpu|mpsbackend)outofmemory|allocationondevice(?=\d*wouldexceed|thiserror|$)": _allocator,
    r"defaultcpuallocator:|std::bad_alloc|(?<!outof)memoryerror(?=:unableto|$)": _on_the_host,
    r"curesulterror:2\(outofmemory": _without_figures("torch-memory-saver", "resume"),
    r"cudafailure2?outofmemory": _without_figures("NCCL"),
    r"(?:cublas|cudnn|cusolver)_status_alloc_failed": _without_figures("cuBLAS or cuDNN"),
    r"(?:cuda|hip)error\]?:?outofmemory|cuda_error_out_of_memory(?!\(maynot)": _without_figures("CUDA"),
    r"(?:failedtoallocate|whenallocating)memoryfor(?=\w{0,60}withsize)|outofworkspacememory": _workspace,
    r"models?.?s?maxseqlen(?=\(\d)": _context_too_long,
    r"noavailablememoryforthecacheblocks": _no_kv("vllm", "vLLM"),
    r"notenoughmemory\.pleasetrytoincrease|leavenogpumemoryforthekvcache": _no_kv("sglang", "SGLang"),
    r"(?:freememoryondevice|availablememoryonnode)(?=[\w:]{0,12}\([\d./]+gib\)onstartupisless)": _less_free,
    r"memorycapacityisunbalanced": _unbalanced,
    r"(?:prefill|decode)?outofmemory\.trytolower": _out_of_pages,
    r"pool[\w-]{0,12}?(?:memory)?leakdetected": _miscount,
    r"(?:memorycgroup)?outofmemory(?:\(oom_kill_allocating_task\))?:kill": _killed,
    r"oomkilled(?!:false)|oom[-_]killevent": _reported_kill,
}
_START, _PARSERS = re.compile("|".join(f"({form})" for form in _FORMS)), list(_FORMS.values())
#: The functions in a traceback that show what the program was doing.
_DURING = {
    "graphs": r"incapture|capture_model|init_(?:cuda|device)_graphs",
    "kv": r"init_memory_pool|_kv_cache_tensors|_allocate_kv_cache|initialize_(?:kv_)?cache|_create_buffers",
    "profile": r"profile_run|determine_(?:num_)?available",
    "weights": r"inload_model|inload_weights|increate_weights|infrom_pretrained",
}


def messages_in(excerpt: LogExcerpt) -> Iterator[tuple[int, Message]]:
    """Yields each memory error in the excerpt, with the number of its line.

    A message ends where the next begins, so one that was cut short does not take the next one's figures.
    """
    text, starts = excerpt.text, list(_START.finditer(excerpt.text))
    bounds = [0, *(found.start() for found in starts), len(text)]
    for found, earlier, later in zip(starts, bounds, bounds[2:], strict=False):
        if excerpt.start <= found.start() < (excerpt.end or len(text)):
            body = text[found.start() : min(later, found.start() + OVERLAP // 4)]
            message = _PARSERS[(found.lastindex or 1) - 1](body)
            traceback = text[earlier : found.start()].rpartition("mostrecentcalllast")[2]
            message.during = next(
                (name for name, marks in _DURING.items() if re.search(marks, traceback)), None
            )
            yield excerpt.line_at(found.start()), message
