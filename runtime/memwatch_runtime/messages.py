"""Everything that passes between our processes: typed structs of numbers and text. Nothing is pickled."""

import struct
from typing import Literal

import msgspec
from msgspec import Struct

from memwatch_models.config import ModelConfig
from memwatch_runtime.settings import EngineSettings

#: A message travels as its length, then its MessagePack encoding.
LENGTH = struct.Struct("<I")

FinishReason = Literal["stop", "length", "error"]


class Sampling(Struct, frozen=True):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    #: 0 for no limit.
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int = 0
    #: How many alternatives to give beside each token's log-probability. None for neither.
    logprobs: int | None = None
    stop_token_ids: frozenset[int] = frozenset()


# From the front end to a worker.


class Load(Struct, frozen=True, tag=True):
    folder: str
    config: ModelConfig
    settings: EngineSettings


class Submit(Struct, frozen=True, tag=True):
    request_id: int
    prompt: list[int]
    sampling: Sampling


class Abort(Struct, frozen=True, tag=True):
    request_id: int


ToWorker = Load | Submit | Abort

# From a worker to the front end.


class Started(Struct, frozen=True, tag=True):
    """Where the worker's agent can be reached, and the file that it writes."""

    agent: str
    recording: str | None


class Progress(Struct, frozen=True, tag=True):
    step: str
    done: int = 0
    total: int = 0


class Ready(Struct, frozen=True, tag=True):
    #: The most tokens that one request can have, prompt and output together.
    context_length: int
    max_running_requests: int
    summary: str


class Failed(Struct, frozen=True, tag=True):
    """The worker's last message."""

    reason: str


class Token(Struct, frozen=True, array_like=True):
    request_id: int
    token_id: int
    finish: FinishReason | None = None
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = []
    #: How many of the prompt's tokens the prefix cache supplied.
    cached_tokens: int = 0


class Tokens(Struct, frozen=True, tag=True):
    tokens: list[Token]


FromWorker = Started | Progress | Ready | Failed | Tokens

# From the scheduler to whatever runs the model.


class Piece(Struct, frozen=True, array_like=True):
    """One request's share of a step."""

    request_id: int
    #: The position of the first of `tokens`. The KV of all before it is in place.
    start: int
    tokens: list[int]
    #: For each layer group, the pages of positions 0 to the last of `tokens`.
    page_tables: list[list[int]]
    #: Whether these are the request's last known tokens, so that the next must be sampled.
    samples: bool


class StepPlan(Struct, frozen=True):
    pieces: list[Piece]

    @property
    def token_count(self) -> int:
        return sum(len(piece.tokens) for piece in self.pieces)

    @property
    def is_decode(self) -> bool:
        return all(piece.samples and len(piece.tokens) == 1 for piece in self.pieces)


def frame(message: ToWorker | FromWorker) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
