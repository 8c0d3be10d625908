"""A paged batch with known contents, and attention over it computed the slow, obvious way."""

import random

import torch

from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS, pages_for
from memwatch_runtime.messages import Piece
from memwatch_runtime.worker.batches import host_inputs

#: (tokens already cached, new tokens) for each sequence.
BATCHES = {
    "decode": [(0, 1), (15, 1), (16, 1), (150, 1)],
    "prefill": [(0, 70)],
    "mixed": [(33, 1), (20, 45), (0, 3), (64, 16), (5, 1)],
}


def attention_error(backend, shape, sequences, dtype=torch.float32, kv_dtype=None, device="cpu"):
    """The largest difference from the truth. Every slot that no sequence owns holds NaN."""
    torch.manual_seed(0)
    total = sum(pages_for(past + new) for past, new in sequences)
    free = random.Random(0).sample(range(1, total + 1), total)
    # Two layers, of which one is used: pages are strided as they are in the pool.
    cache = torch.full((total + 1, 2, *shape.page_shape()), torch.nan, dtype=kv_dtype or dtype)
    cache[NULL_PAGE] = 0
    pieces, rows, expected = [], [], []
    for past, new in sequences:
        table = [free.pop() for _ in range(pages_for(past + new))]
        qkv = torch.randn(past + new, shape.heads + 2 * shape.kv_heads, shape.head_size).to(dtype)
        q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        for position in range(past):
            slot = cache[table[position // PAGE_TOKENS], 1, :, position % PAGE_TOKENS]
            slot[0], slot[1] = k[position], v[position]
        gone = max(0, past + 1 - shape.reach) // PAGE_TOKENS
        pieces.append(Piece(0, past, [0] * new, [[NULL_PAGE] * gone + table[gone:]], True))
        rows.append(qkv[past:])
        expected.append(_dense(q, k.to(cache.dtype), v.to(cache.dtype), shape)[past:])
    batch = host_inputs(pieces).batches[0]
    backend.plan(batch, batch.to(torch.device(device)))
    q, k, v = torch.cat(rows).to(device).split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
    out = backend(q, k, v, cache.to(device)[:, 1])
    return float((out.cpu().double() - torch.cat(expected)).abs().nan_to_num(1e9).max())


def _dense(q, k, v, shape):
    k, v = (x.double().repeat_interleave(shape.heads // shape.kv_heads, 1) for x in (k, v))
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / shape.head_size**0.5
    scores = scores.masked_fill((age < 0) | (age >= shape.reach), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v)
