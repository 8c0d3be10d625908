"""Turns a step plan into the tensors that the model reads."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from memwatch_kernels.attention.base import PagedBatch
from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS, pages_for
from memwatch_kernels.transfers import upload
from memwatch_runtime.ipc.messages import CrossAttentionSpan, ScheduledRequest


class Inputs(NamedTuple):
    tokens: Tensor
    #: [tokens, 3]: time, height and width.
    positions: Tensor
    #: bool [tokens, 1], or empty without cross-attention.
    after_image: Tensor
    #: One for each layer group, and then one for any cross-attention.
    batches: list[PagedBatch]

    def to(self, device: torch.device) -> "Inputs":
        if device.type == "cpu":
            return self
        tokens, positions, after_image = (upload(x, device) for x in self[:3])
        return Inputs(tokens, positions, after_image, [batch.to(device) for batch in self.batches])


def host_inputs(pieces: list[ScheduledRequest], cross: bool = False) -> Inputs:
    """Built in NumPy, whose calls cost a fraction of PyTorch's on arrays this small."""
    counts = [len(piece.tokens) for piece in pieces]
    query_starts = np.array([0, *accumulate(counts)], np.int32)
    kv_lengths = np.array([piece.start + len(piece.tokens) for piece in pieces], np.int32)
    sequence = np.repeat(np.arange(len(pieces)), counts)
    positions = np.arange(query_starts[-1]) + (kv_lengths - query_starts[1:])[sequence]
    ends, batches = (positions + 1).astype(np.int32), []
    for tables in zip(*(piece.page_tables for piece in pieces), strict=True):
        table = np.full((len(pieces), max(map(len, tables))), NULL_PAGE, np.int32)
        for row, pages in zip(table, tables, strict=True):
            row[: len(pages)] = pages
        pages_written = table[sequence, positions // PAGE_TOKENS].astype(np.int64)
        arrays = (query_starts, kv_lengths, table, pages_written, positions % PAGE_TOKENS, ends, table[:, :0])
        batches.append(PagedBatch(*map(torch.from_numpy, arrays)))
    tokens = np.array([token for piece in pieces for token in piece.tokens], np.int64)
    rotary = np.repeat(positions[:, None], 3, axis=1)
    for piece, start in zip(pieces, query_starts, strict=False):
        if piece.positions is not None:
            rotary[start : start + len(piece.tokens)] = piece.positions
        for part in piece.embeddings:
            slots = np.array(part.offsets) + start
            tokens[slots] = 0  # Any will do, and an image's own may have no row in the table.
            if part.together:
                ends[slots] = ends[slots[-1]]
    after_image = np.empty((0, 1), bool)
    if cross:
        cross_spans = [
            x
            for piece in pieces
            for x in piece.cross_spans or [CrossAttentionSpan(len(piece.tokens), False, [])]
        ]
        after_image = np.repeat(
            [[x.after_image] for x in cross_spans], [x.tokens for x in cross_spans], axis=0
        )
        batches.append(cross_batch(cross_spans))
    return Inputs(torch.from_numpy(tokens), torch.from_numpy(rotary), torch.from_numpy(after_image), batches)


def cross_batch(cross_spans: list[CrossAttentionSpan]) -> PagedBatch:
    """Each is a sequence of its own. One that sees nothing has the null page, with no key in it."""
    widths = [max(1, sum(pages_for(keys) for _, keys in sight.images)) for sight in cross_spans]
    table, fills = np.zeros((2, len(cross_spans), max(widths)), np.int32)
    for row, sight in enumerate(cross_spans):
        at = 0
        for pages, keys in sight.images:
            count = pages_for(keys)
            table[row, at : at + count] = pages[:count]
            fills[row, at : at + count] = np.arange(keys, 0, -PAGE_TOKENS).clip(max=PAGE_TOKENS)
            at += count
    counts, lengths = [sight.tokens for sight in cross_spans], np.array(widths, np.int32) * PAGE_TOKENS
    query_starts, nothing = np.array([0, *accumulate(counts)], np.int32), np.empty(0, np.int64)
    arrays = (query_starts, lengths, table, nothing, nothing, np.repeat(lengths, counts), fills)
    return PagedBatch(*map(torch.from_numpy, arrays))


def filler(groups: int, length: int = 1) -> ScheduledRequest:
    """A sequence that belongs to no request and touches only the null page: for padding and warm-up."""
    return ScheduledRequest(
        -1, 0, [0] * length, [[NULL_PAGE] * -(-length // PAGE_TOKENS)] * groups, samples=True
    )
