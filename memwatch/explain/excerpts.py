"""Finds the parts of a log that may hold a memory error, and strips colours, prefixes and escapes from them.

An excerpt comes out in lower case and with no white space, so that it reads the same however its lines were
wrapped. Memory use is constant, since most of a log is only searched for a few keywords.
"""

from __future__ import annotations

import io
import json
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

#: Every known message has two or more of these keywords, so that a line break in one does not hide it.
_KEYWORDS = (
    "ut of mem",
    "OutOfMem",
    "OUT_OF_MEM",
    "to allocate",
    "total capac",
    "ALLOC_FAILED",
    "CPUAlloc",
    "bad_alloc",
    "MemoryError",
    "AlignedAllo",
    "n device",
    "unbalanced",
    "occupied by other",
    "enough mem",
    "fraction-static",
    "KV cache",
    "cache blocks",
    "gpu_memory_utilization`",
    "less than desired",
    "leak detected",
    "available_size",
    "Killed",
    "oom-kill",
    "oom_kill",
    "OOM",
    "valiable tok",
    "batch size.",
    "saver.cpp",
    "uda failure",
)
#: The strings that show which engine wrote a log, in order of precedence.
_ENGINES = {
    "memwatch": ("memwatch_runtime",),
    "sglang": ("sglang", "SGLang", " TP0]", "mem_fraction_static", "mem-fraction-static"),
    "vllm": ("vllm", "vLLM", "VllmWorker", "(EngineCore", "(Worker_", "gpu_memory_utilization"),
}
_FRACTION = re.compile(r"(?:mem.fraction.static|gpu.memory.utilization)['\"]?[=: ]+(0\.\d+)")
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\u001b|\\033|#033|\^\[|␛)?\[\d[\d;]{0,20}m|\x1b\[[\d;?]*[A-Za-z]")
_ESCAPED_BREAK = re.compile(r"(?:\\+r)?\\+n(?![a-z]*\.py)")
_JSON_LINE = re.compile(r'^\{"log": ?"|", ?"stream": ?"\w+".*')
_PREFIX = re.compile(
    r"""(?:\s*(?:
        \[[^\]]{0,100}\]:?                                   # [rank0]: [2025-01-01 10:00:00 TP0] [pod/name]
      | \([^()]{0,60}\bpid=[^()]{0,60}\)                      # (Worker_TP0 pid=12)
      | (?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b:?(?:\ \d\d-\d\d\ [\d:]+)?(?:\ [\w.]+:\d+\])?
      | \d{4}[-/]\d\d[-/]\d\d[T\ ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?(?:\ std(?:out|err)\ [FP])?
      | (?:[A-Z][a-z]{2}\ [\ \d]\d\ )?\d\d:\d\d:\d\d[\d.,]*
      | (?:[\w.-]+\ )?(?:[\w.-]+\[\d+\]|kernel):             # syslog
      | [\w.-]+\ *\|(?=\ |$)                                  # docker compose
      | \d{1,4}:(?=\ )                                        # srun --label
      | [>|│┃]|E(?=\ {3})|-(?=\ )
    ))*""",
    re.VERBOSE,
)
_RANK = re.compile(r"(?:\brank ?=?|(?<![A-Za-z])TP|\[default|^ *(?=\d+: ))(\d{1,6})")
_PID = re.compile(r"\bpid=(\d{1,9})")
_NOISE = re.compile(r"[\s│┃`'\"\\\x00\ufeff]+")
_CHUNK, _LONGEST_LINE = 1 << 20, 1 << 14
#: How many lines are kept before a keyword, for the traceback, and after it, for the figures.
_BEFORE, _AFTER = 120, 40
_LONGEST_EXCERPT, _MAX_PROCESSES = 1 << 16, 256
#: When an excerpt is cut for length, the next one begins with this many of its last characters.
OVERLAP = 1 << 14


@dataclass
class LogExcerpt:
    """The lines that one process wrote near a keyword. Other processes' lines go into their own excerpts."""

    rank: int | None
    pid: int | None
    text: str = ""
    #: This excerpt owns the messages that begin from `start` to `end`. The rest belong to the overlapping
    #: excerpt before or after it.
    start: int = 0
    end: int | None = None
    #: For each line, its offset in `text` and its number in the log.
    offsets: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)

    def line_at(self, offset: int) -> int:
        """Returns the number of the log's line that an offset in `text` came from."""
        return self.lines[max(0, bisect_right(self.offsets, offset) - 1)]

    def cut(self) -> LogExcerpt:
        """Ends this excerpt, and returns the overlapping one that continues it."""
        self.end, keep = len(self.text) - OVERLAP // 4, len(self.text) - OVERLAP
        at = max(0, bisect_right(self.offsets, keep) - 1)
        offsets = [offset - keep for offset in self.offsets[at:]]
        return LogExcerpt(
            self.rank, self.pid, self.text[keep:], self.end - keep, None, offsets, self.lines[at:]
        )


class Log:
    """Reads a log once, as a stream. `head` is its first bytes, which tell its encoding."""

    def __init__(self, file: BinaryIO, head: bytes) -> None:
        self._text = io.TextIOWrapper(file, json.detect_encoding(head), errors="replace")
        #: The count of lines, the engines seen and the memory fraction are final once the log has been read.
        self.lines, self.engines = 0, set[str]()
        self.fraction: str | None = None

    @property
    def engine(self) -> str:
        """The engine that wrote the log. SGLang precedes vLLM, since its tracebacks can name vLLM."""
        return next((name for name in _ENGINES if name in self.engines), "torch")

    def excerpts(self) -> Iterator[LogExcerpt]:
        by_process: dict[tuple[int | None, int | None], LogExcerpt] = {}
        process: tuple[int | None, int | None] = (None, None)
        for number, line in self._lines_near_keywords():
            if line is None or len(by_process) > _MAX_PROCESSES:
                yield from by_process.values()
                by_process = {}
            for fragment in _ESCAPED_BREAK.split(_JSON_LINE.sub("", _COLOUR.sub("", line))) if line else ():
                prefix = found[0] if (found := _PREFIX.match(fragment)) else ""
                # A line that names no rank or PID belongs to the same process as the line before.
                if (named := (_number(_RANK, prefix), _number(_PID, prefix))) != (None, None):
                    process = named
                excerpt = by_process.setdefault(process, LogExcerpt(*process))
                if text := _NOISE.sub("", fragment[len(prefix) :]).lower():
                    excerpt.offsets.append(len(excerpt.text))
                    excerpt.lines.append(number)
                    excerpt.text += text
                if len(excerpt.text) > _LONGEST_EXCERPT:
                    by_process[process] = excerpt.cut()
                    yield excerpt
        yield from by_process.values()

    def _lines_near_keywords(self) -> Iterator[tuple[int, str | None]]:
        """Yields each line near a keyword with its number, and None in place of a line at each gap."""
        before: deque[tuple[int, str]] = deque(maxlen=_BEFORE)
        lines_to_keep = 0
        while chunk := self._text.read(_CHUNK) + self._text.readline(_LONGEST_LINE):
            self._detect_engine(chunk)
            keywords = [keyword for keyword in _KEYWORDS if keyword in chunk]
            first, self.lines = self.lines + 1, self.lines + chunk.count("\n")
            lines = chunk.removesuffix("\n").rsplit("\n", -1 if keywords or lines_to_keep else _BEFORE)
            if not keywords and not lines_to_keep:
                tail = lines[-_BEFORE:]
                before.extend(enumerate((x[-_LONGEST_LINE:] for x in tail), self.lines + 1 - len(tail)))
                continue
            has_keyword = re.compile("|".join(map(re.escape, keywords)) or "(?!)").search
            for number, line in enumerate(lines, first):
                if has_keyword(line):
                    yield from before
                    before.clear()
                    lines_to_keep = _AFTER
                if not lines_to_keep:
                    before.append((number, line[-_LONGEST_LINE:]))
                    continue
                yield number, line
                if not (lines_to_keep := lines_to_keep - 1):
                    yield number, None

    def _detect_engine(self, chunk: str) -> None:
        """Notes any engine, and any setting of its memory fraction, that the chunk mentions."""
        self.engines |= {
            x for x in _ENGINES.keys() - self.engines if any(mark in chunk for mark in _ENGINES[x])
        }
        if (
            self.engines
            and ("fraction" in chunk or "utilization" in chunk)
            and (found := _FRACTION.search(chunk))
        ):
            self.fraction = found[1]


def _number(pattern: re.Pattern[str], prefix: str) -> int | None:
    return int(found[1]) if prefix and (found := pattern.search(prefix)) else None
