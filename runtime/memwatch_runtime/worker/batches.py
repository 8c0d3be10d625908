"""Turns a step plan into the tensors that the model reads."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from memwatch_kernels.attention.base import PagedBatch
from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS
from memwatch_runtime.messages import Piece


class Inputs(NamedTuple):
    tokens: Tensor
    #: [tokens, 3]: time, height and width.
    positions: Tensor
    #: One for each layer group.
    batches: list[PagedBatch]

    def to(self, device: torch.device) -> "Inputs":
        tokens, positions = (x.to(device, non_blocking=True) for x in (self.tokens, self.positions))
        return Inputs(tokens, positions, [batch.to(device) for batch in self.batches])


def host_inputs(pieces: list[Piece]) -> Inputs:
    """Built in NumPy, whose calls cost a fraction of PyTorch's on arrays this small."""
    counts = [len(piece.tokens) for piece in pieces]
    query_starts = np.array([0, *accumulate(counts)], np.int32)
    kv_lengths = np.array([piece.start + len(piece.tokens) for piece in pieces], np.int32)
    sequence = np.repeat(np.arange(len(pieces)), counts)
    positions = np.arange(query_starts[-1]) + (kv_lengths - query_starts[1:])[sequence]
    batches = []
    for tables in zip(*(piece.page_tables for piece in pieces), strict=True):
        table = np.full((len(pieces), max(map(len, tables))), NULL_PAGE, np.int32)
        for row, pages in zip(table, tables, strict=True):
            row[: len(pages)] = pages
        pages_written = table[sequence, positions // PAGE_TOKENS].astype(np.int64)
        arrays = (query_starts, kv_lengths, table, pages_written, positions % PAGE_TOKENS)
        batches.append(PagedBatch(*map(torch.from_numpy, arrays)))
    tokens = np.array([token for piece in pieces for token in piece.tokens], np.int64)
    rotary = np.repeat(positions[:, None], 3, axis=1)
    for piece, start in zip(pieces, query_starts, strict=False):
        if piece.positions is not None:
            rotary[start : start + len(piece.tokens)] = piece.positions
    return Inputs(torch.from_numpy(tokens), torch.from_numpy(rotary), batches)


def filler(groups: int, length: int = 1) -> Piece:
    """A sequence that belongs to no request and touches only the null page: for padding and warm-up."""
    return Piece(-1, 0, [0] * length, [[NULL_PAGE] * -(-length // PAGE_TOKENS)] * groups, samples=True)
