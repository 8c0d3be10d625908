"""Chooses each request's next token from a batch of logits."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from memwatch_kernels.transfers import download, upload
from memwatch_runtime.ipc.messages import SamplingParams, Scored
from memwatch_runtime.scheduler.request import Request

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


class Sampled(NamedTuple):
    #: On the device, where the next step can read them before the host has.
    tokens: Tensor
    #: Waits for them.
    choices: Callable[[], list[Choice]]


def sample(logits: Tensor, requests: Sequence[Request], ahead: int = 0) -> Sampled:
    """Overwrites `logits`. Log-probabilities are the model's, before penalties and temperature.

    Each request has `ahead` tokens that it has not been told of. Only top-p waits for the device.
    """
    settings, device = [request.sampling for request in requests], logits.device
    reporting = [row for row, sampling in enumerate(settings) if sampling.logprobs is not None]
    logprobs = _logprobs(logits[upload(reporting, device)]) if reporting else None
    _penalise(logits, requests)
    best, tokens = logits.max(1)
    if rows := [row for row, sampling in enumerate(settings) if sampling.temperature >= _GREEDY]:
        index = upload(rows, device)
        tokens[index] = _draw(logits[index], [requests[row] for row in rows], ahead)
    chosen, scores = download(tokens, best), None
    if logprobs is not None:
        counts = [settings[row].logprobs or 0 for row in reporting]
        scores = _report(logprobs, tokens[upload(reporting, device)], counts)

    def choices() -> list[Choice]:
        found = [
            Choice(x if math.isfinite(top) else None, None, []) for x, top in zip(*chosen(), strict=True)
        ]
        for row, scored in zip(reporting, scores() if scores else (), strict=True):
            found[row] = Choice(found[row].token_id, scored.logprob, scored.alternatives)
        return found

    return Sampled(tokens, choices)


def score(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Scored]:
    """The log-probability of the token that really followed each row."""
    return _report(_logprobs(logits), upload(tokens, logits.device), alternatives)()


def _logprobs(logits: Tensor) -> Tensor:
    return logits.log_softmax(1).clamp_(min=_IMPOSSIBLE)


def _report(logprobs: Tensor, tokens: Tensor, counts: list[int]) -> Callable[[], list[Scored]]:
    known = tokens.clamp(max=logprobs.shape[1] - 1)  # An image's token may lie beyond the vocabulary.
    chosen = logprobs.gather(1, known[:, None]).flatten().masked_fill_(known != tokens, _IMPOSSIBLE)
    top = logprobs.topk(min(logprobs.shape[1], max(counts)))
    columns = download(tokens, chosen, top.indices, top.values)
    return lambda: [
        Scored(token, logprob, [*zip(ids, values, strict=True)][:n])
        for token, logprob, ids, values, n in zip(*columns(), counts, strict=True)
    ]


def _penalise(logits: Tensor, requests: Sequence[Request]) -> None:
    """Repetition counts the prompt too, as in transformers; the others only the output, as at OpenAI."""
    vocab, flat = logits.shape[1], logits.view(-1)
    factors: dict[int, float] = {}
    changes: defaultdict[int, float] = defaultdict(float)
    for row, request in enumerate(requests):
        sampling, start = request.sampling, row * vocab
        if sampling.repetition_penalty != 1:
            factors |= {start + x: sampling.repetition_penalty for x in set(request.tokens) if x < vocab}
        for token, bias in sampling.logit_bias.items():
            changes[start + token] = bias
        if sampling.frequency_penalty or sampling.presence_penalty:
            for token, count in Counter(request.tokens[request.prompt_length :]).items():
                changes[start + token] -= sampling.frequency_penalty * count + sampling.presence_penalty
    if factors:
        index, factor = upload([*factors], flat.device), _column([*factors.values()], flat)[:, 0]
        flat[index] = torch.where((scores := flat[index]) > 0, scores / factor, scores * factor)
    if changes:
        flat.index_add_(0, upload([*changes], flat.device), _column([*changes.values()], flat)[:, 0])


def _column(values: list[float], like: Tensor) -> Tensor:
    return upload(values, like.device, like.dtype)[:, None]


def _draw(logits: Tensor, requests: Sequence[Request], ahead: int) -> Tensor:
    settings = [request.sampling for request in requests]
    probs = logits.div_(_column([s.temperature for s in settings], logits)).softmax(1)
    if any(s.top_k or s.top_p < 1 or s.min_p for s in settings):
        probs.masked_fill_(probs < _least_kept(probs, settings), 0)
    cumulative = probs.cumsum(1)
    draws = [_uniform(request.sampling.seed, request.output_length + ahead) for request in requests]
    targets = cumulative[:, -1:] * _column(draws, logits)
    # A GPU's parallel sum can rise by a rounding error at a token that was filtered out.
    cumulative = cumulative.masked_fill_(probs == 0, 0)
    return (cumulative >= torch.minimum(targets, cumulative.amax(1, keepdim=True))).max(1).indices


def _least_kept(probs: Tensor, settings: Sequence[SamplingParams]) -> Tensor:
    """For each row, the least probability that survives top-k, then top-p, then min-p."""
    vocab = probs.shape[1]
    top_k = upload([s.top_k if s.top_k < vocab else 0 for s in settings], probs.device)[:, None]
    top_p = _column([s.top_p for s in settings], probs)
    for width in (min(vocab, max(_LIKELIEST, *(s.top_k % vocab for s in settings))), vocab):
        ranked = probs.topk(width).values
        mass = ranked.cumsum(1)
        kth = (top_k - 1).clamp(min=0)
        wanted = top_p * mass.gather(1, kth).where(top_k > 0, 1)
        if (
            width == vocab
            or all(s.top_p == 1 for s in settings)
            or bool(((mass[:, -1:] >= wanted) | (top_p == 1)).all())
        ):
            break
    by_k = ranked.gather(1, kth).where(top_k > 0, 0)
    by_p = ranked.gather(1, torch.searchsorted(mass, wanted).clamp_(max=width - 1)).where(top_p < 1, 0)
    return by_k.maximum(by_p).maximum(ranked[:, :1] * _column([s.min_p for s in settings], probs))


def _uniform(seed: int, position: int) -> float:
    """In (0, 1], from the seed and position alone: neither the batch nor a preemption can change it."""
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=3).digest()
    return (int.from_bytes(digest) + 1) / 2**24
