"""Chooses each request's next token from a batch of logits."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from memwatch_runtime.messages import Sampling, Scored
from memwatch_runtime.request import Request

# Below this, temperature means greedy: dividing by it would overflow.
_GREEDY = 1e-5
# top-k and top-p nearly always cut among this many tokens, which spares a sort of the vocabulary.
_LIKELIEST = 256
#: What OpenAI gives for a token that cannot occur. JSON has no infinity.
_IMPOSSIBLE = -9999.0


class Choice(NamedTuple):
    #: None if the model's output was not finite.
    token_id: int | None
    logprob: float | None
    alternatives: list[tuple[int, float]]


def sample(logits: Tensor, requests: Sequence[Request]) -> list[Choice]:
    """Overwrites `logits`. Log-probabilities are the model's, before penalties and temperature."""
    settings = [request.sampling for request in requests]
    reporting = [row for row, sampling in enumerate(settings) if sampling.logprobs is not None]
    logprobs = _logprobs(logits[reporting]) if reporting else None
    for row, request in enumerate(requests):
        _penalise(logits, row, request)
    best, tokens = logits.max(1)
    if rows := [row for row, sampling in enumerate(settings) if sampling.temperature >= _GREEDY]:
        tokens[rows] = _draw(logits[rows], [requests[row] for row in rows])
    choices = [Choice(t if t >= 0 else None, None, []) for t in tokens.where(best.isfinite(), -1).tolist()]
    if logprobs is not None:
        counts = [settings[row].logprobs or 0 for row in reporting]
        for row, scored in zip(reporting, _report(logprobs, tokens[reporting], counts), strict=True):
            choices[row] = Choice(choices[row].token_id, scored.logprob, scored.alternatives)
    return choices


def score(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Scored]:
    """The log-probability of the token that really followed each row."""
    return _report(_logprobs(logits), torch.tensor(tokens, device=logits.device), alternatives)


def _logprobs(logits: Tensor) -> Tensor:
    return logits.log_softmax(1).clamp_(min=_IMPOSSIBLE)


def _report(logprobs: Tensor, tokens: Tensor, counts: list[int]) -> list[Scored]:
    known = tokens.clamp(max=logprobs.shape[1] - 1)  # An image's token may lie beyond the vocabulary.
    chosen = logprobs.gather(1, known[:, None]).flatten().where(known == tokens, _IMPOSSIBLE).tolist()
    top = logprobs.topk(min(logprobs.shape[1], max(counts)))
    rows = zip(tokens.tolist(), chosen, top.indices.tolist(), top.values.tolist(), counts, strict=True)
    return [
        Scored(token, logprob, [*zip(ids, values, strict=True)][:n])
        for token, logprob, ids, values, n in rows
    ]


def _penalise(logits: Tensor, row: int, request: Request) -> None:
    """Repetition counts the prompt too, as in transformers; the others only the output, as at OpenAI."""
    sampling = request.sampling
    if sampling.repetition_penalty != 1:
        seen = torch.tensor(
            [x for x in set(request.tokens) if x < logits.shape[1]], dtype=torch.int64, device=logits.device
        )
        scores, penalty = logits[row, seen], sampling.repetition_penalty
        logits[row, seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    changes = dict(sampling.logit_bias)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(request.tokens[request.prompt_length :]).items():
            changes[token] = (
                changes.get(token, 0) - sampling.frequency_penalty * count - sampling.presence_penalty
            )
    if changes:
        logits[row, list(changes)] += logits.new_tensor(list(changes.values()))


def _draw(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    settings = [request.sampling for request in requests]
    probs = logits.div_(logits.new_tensor([s.temperature for s in settings])[:, None]).softmax(1)
    if any(s.top_k or s.top_p < 1 or s.min_p for s in settings):
        probs.masked_fill_(probs < _least_kept(probs, settings), 0)
    cumulative = probs.cumsum(1)
    targets = cumulative[:, -1:] * logits.new_tensor([_uniform(request) for request in requests])[:, None]
    # A GPU's parallel sum can rise by a rounding error at a token that was filtered out.
    cumulative = cumulative.masked_fill_(probs == 0, 0)
    return (cumulative >= torch.minimum(targets, cumulative.amax(1, keepdim=True))).max(1).indices


def _least_kept(probs: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """For each row, the least probability that survives top-k, then top-p, then min-p."""
    vocab = probs.shape[1]
    top_k = torch.tensor([s.top_k if s.top_k < vocab else 0 for s in settings], device=probs.device)[:, None]
    top_p = probs.new_tensor([s.top_p for s in settings])[:, None]
    for width in (min(vocab, max(_LIKELIEST, *(s.top_k % vocab for s in settings))), vocab):
        ranked = probs.topk(width).values
        mass = ranked.cumsum(1)
        kth = (top_k - 1).clamp(min=0)
        wanted = top_p * mass.gather(1, kth).where(top_k > 0, 1)
        if width == vocab or bool(((mass[:, -1:] >= wanted) | (top_p == 1)).all()):
            break
    by_k = ranked.gather(1, kth).where(top_k > 0, 0)
    by_p = ranked.gather(1, torch.searchsorted(mass, wanted).clamp_(max=width - 1)).where(top_p < 1, 0)
    return by_k.maximum(by_p).maximum(ranked[:, :1] * probs.new_tensor([s.min_p for s in settings])[:, None])


def _uniform(request: Request) -> float:
    """In (0, 1], from the seed and position alone: neither the batch nor a preemption can change it."""
    digest = hashlib.blake2b(
        f"{request.sampling.seed}:{request.output_length}".encode(), digest_size=3
    ).digest()
    return (int.from_bytes(digest) + 1) / 2**24
