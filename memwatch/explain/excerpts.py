"""Finds the parts of a log that may hold a memory error, and undoes what was done to them on the way.

A passage comes out in lower case, with no prefix and no white space, so that it reads the same however it
was wrapped. Memory stays constant: most of a log is only searched for a few words.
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

#: Each form has two or more of these, so that a line break in one does not hide it.
_CLUES = (
    *(
        "ut of mem",
        "OutOfMem",
        "OUT_OF_MEM",
        "to allocate",
        "total capac",
        "ALLOC_FAILED",
        "CPUAlloc",
        "bad_alloc",
    ),
    *(
        "MemoryError",
        "AlignedAllo",
        "n device",
        "unbalanced",
        "occupied by other",
        "enough mem",
        "fraction-static",
    ),
    *(
        "KV cache",
        "cache blocks",
        "gpu_memory_utilization`",
        "less than desired",
        "leak detected",
        "available_size",
    ),
    *("Killed", "oom-kill", "oom_kill", "OOM", "valiable tok", "batch size.", "saver.cpp", "uda failure"),
)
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
#: Lines that are kept around a clue: its traceback before, and its figures after.
_BEFORE, _AFTER = 120, 40
_LONGEST_PASSAGE, _MOST_SPEAKERS = 1 << 16, 256
#: A passage that is cut for length begins the next with this much of its end.
OVERLAP = 1 << 14


@dataclass
class LogExcerpt:
    """What one process wrote. Its neighbours' lines, which come in between, are in passages of their own."""

    rank: int | None
    pid: int | None
    text: str = ""
    #: Messages that start before this were in the last passage; and after `end`, will be in the next.
    start: int = 0
    end: int | None = None
    offsets: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)

    def line_at(self, offset: int) -> int:
        return self.lines[max(0, bisect_right(self.offsets, offset) - 1)]

    def cut(self) -> LogExcerpt:
        """Returns the one that goes on from this."""
        self.end, keep = len(self.text) - OVERLAP // 4, len(self.text) - OVERLAP
        at = max(0, bisect_right(self.offsets, keep) - 1)
        offsets = [offset - keep for offset in self.offsets[at:]]
        return LogExcerpt(
            self.rank, self.pid, self.text[keep:], self.end - keep, None, offsets, self.lines[at:]
        )


class Log:
    def __init__(self, file: BinaryIO, head: bytes) -> None:
        self._text = io.TextIOWrapper(file, json.detect_encoding(head), errors="replace")
        #: These are known once the passages have been read.
        self.lines, self.engines = 0, set[str]()
        self.fraction: str | None = None

    @property
    def engine(self) -> str:
        """SGLang's tracebacks can name vLLM, but not the reverse."""
        return next((name for name in _ENGINES if name in self.engines), "torch")

    def passages(self) -> Iterator[LogExcerpt]:
        speakers: dict[tuple[int | None, int | None], LogExcerpt] = {}
        speaker: tuple[int | None, int | None] = (None, None)
        for number, line in self._near_clues():
            if line is None or len(speakers) > _MOST_SPEAKERS:
                yield from speakers.values()
                speakers = {}
            for piece in _ESCAPED_BREAK.split(_JSON_LINE.sub("", _COLOUR.sub("", line))) if line else ():
                prefix = found[0] if (found := _PREFIX.match(piece)) else ""
                # A line with no name of its own goes on from the one before.
                if (named := (_number(_RANK, prefix), _number(_PID, prefix))) != (None, None):
                    speaker = named
                passage = speakers.setdefault(speaker, LogExcerpt(*speaker))
                if said := _NOISE.sub("", piece[len(prefix) :]).lower():
                    passage.offsets.append(len(passage.text))
                    passage.lines.append(number)
                    passage.text += said
                if len(passage.text) > _LONGEST_PASSAGE:
                    speakers[speaker] = passage.cut()
                    yield passage
        yield from speakers.values()

    def _near_clues(self) -> Iterator[tuple[int, str | None]]:
        """Numbered lines, with None at each gap."""
        before: deque[tuple[int, str]] = deque(maxlen=_BEFORE)
        left = 0
        while chunk := self._text.read(_CHUNK) + self._text.readline(_LONGEST_LINE):
            self._notice(chunk)
            clues = [clue for clue in _CLUES if clue in chunk]
            first, self.lines = self.lines + 1, self.lines + chunk.count("\n")
            lines = chunk.removesuffix("\n").rsplit("\n", -1 if clues or left else _BEFORE)
            if not clues and not left:
                tail = lines[-_BEFORE:]
                before.extend(enumerate((x[-_LONGEST_LINE:] for x in tail), self.lines + 1 - len(tail)))
                continue
            has_clue = re.compile("|".join(map(re.escape, clues)) or "(?!)").search
            for number, line in enumerate(lines, first):
                if has_clue(line):
                    yield from before
                    before.clear()
                    left = _AFTER
                if not left:
                    before.append((number, line[-_LONGEST_LINE:]))
                    continue
                yield number, line
                if not (left := left - 1):
                    yield number, None

    def _notice(self, chunk: str) -> None:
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
