"""Everything that passes between our processes: typed structs of numbers, text and host bytes.

Nothing is pickled, and no field can hold a tensor: a pickled CUDA tensor is rebuilt on the sender's GPU.
"""

import struct
from typing import Literal

import msgspec
from msgspec import Struct

from memwatch_models.config import ModelConfig
from memwatch_runtime.settings import EngineSettings, Topology

#: A message travels as its length, then its MessagePack encoding.
LENGTH = struct.Struct("<I")

FinishReason = Literal["stop", "length", "error"]
Tag = Literal["weights", "kv_cache", "cuda_graph"]
Stage = Literal["check", "apply", "commit", "undo"]
#: (time, height, width). All three are equal for text.
Position = tuple[int, int, int]


class SamplingParams(Struct, frozen=True):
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
    #: Also score each of the prompt's tokens after the one at this index.
    score_prompt_after: int | None = None
    stop_token_ids: frozenset[int] = frozenset()

    @property
    def reads_history(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


class ImageRef(Struct, frozen=True):
    """An image in a prompt. Its pixels follow only if a worker asks for them."""

    #: The SHA-256 of its size and pixels.
    key: bytes
    #: For each of its embeddings, the index in the prompt of the token that it replaces. With
    #: cross-attention, the index of its one token.
    slots: list[int]
    shape: tuple[int, ...]
    tiles: int
    grid: tuple[int, int] | None
    #: With cross-attention: how many of its keys show the image, and how many it has with padding.
    keys: tuple[int, int] | None = None
    #: Its tokens all see one another, so a step that computes any must compute the rest.
    together: bool = False

    @property
    def rows(self) -> int:
        """The room that it takes in the vision cache."""
        return len(self.slots) if self.keys is None else self.keys[1]


class Prompt(Struct, frozen=True):
    tokens: list[int]
    images: list[ImageRef] = []
    #: For M-RoPE. Otherwise a token's position is its index.
    positions: list[Position] | None = None


# From the front end to a worker. Only the first rank of each replica, its leader, gets any once it serves.


class LoadModel(Struct, frozen=True, tag=True):
    config: ModelConfig
    settings: EngineSettings
    topology: Topology
    #: Where ranks find one another: a file's path, or HOST:PORT. None if they need not.
    store: str | None = None


class MinReduce(Struct, frozen=True, tag=True):
    """During start-up each rank offers a size, and all are then sent the least."""

    value: int


class Submit(Struct, frozen=True, tag=True):
    request_id: int
    prompt: Prompt
    sampling: SamplingParams
    #: What it had generated when it was held back for a slow client.
    output: list[int] = []


class Abort(Struct, frozen=True, tag=True):
    request_id: int


class Pixels(Struct, frozen=True, tag=True):
    key: bytes
    #: None if no request that has this image is left.
    data: bytes | None


class Flush(Struct, frozen=True, tag=True):
    call: int

    @property
    def empties_caches(self) -> bool:
        return True


class Pause(Struct, frozen=True, tag=True):
    call: int
    stage: Stage
    tags: list[Tag]
    backup: bool = False

    @property
    def empties_caches(self) -> bool:
        return self.stage == "apply" and "kv_cache" in self.tags


class Resume(Struct, frozen=True, tag=True):
    call: int
    stage: Stage
    tags: list[Tag]

    @property
    def empties_caches(self) -> bool:
        return False


class Update(Struct, frozen=True, tag=True):
    call: int
    stage: Stage
    #: None for dummy weights.
    folder: str | None

    @property
    def empties_caches(self) -> bool:
        return self.stage == "apply"


#: Sent only to a leader that has no request. It passes it on, and every rank answers `ControlResult`.
Control = Flush | Pause | Resume | Update


class AskStatus(Struct, frozen=True, tag=True):
    pass


ToWorker = LoadModel | MinReduce | Submit | Abort | Pixels | Control | AskStatus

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
    max_total_tokens: int
    #: The most embeddings that one image can have; with cross-attention, all of a request's.
    max_image_tokens: int
    summary: str
    #: Beyond this many embeddings, an image that is encoded whole is scaled down. None for a text model.
    max_encoder_tokens: int | None = None


class Failed(Struct, frozen=True, tag=True):
    """The worker's last message."""

    reason: str
    #: It lost another rank, which has the real story.
    collateral: bool = False


class Scored(Struct, frozen=True, array_like=True):
    token_id: int
    logprob: float
    alternatives: list[tuple[int, float]]


class Token(Struct, frozen=True, array_like=True):
    request_id: int
    token_id: int
    finish: FinishReason | None = None
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = []
    #: Its place in the output, so that a lost one is noticed.
    index: int = 0
    #: How many of the prompt's tokens the prefix cache supplied.
    cached_tokens: int = 0


class Tokens(Struct, frozen=True, tag=True):
    tokens: list[Token]


class Scores(Struct, frozen=True, tag=True):
    """The next of a prompt's scores.

    Each step sends its own, so that a worker never holds a prompt's worth.
    """

    request_id: int
    scores: list[Scored]


class OutOfMemory(Struct, frozen=True, tag=True):
    """The request has been given up."""

    request_id: int
    phase: str


class NeedPixels(Struct, frozen=True, tag=True):
    key: bytes


class PauseReport(Struct, frozen=True):
    """A rank's account of a pause. None where its device gives no total."""

    rank: int
    device: str
    expected_bytes: int
    #: How far the driver's or the kernel's figure fell.
    freed_bytes: int | None
    total_bytes: int | None
    #: By owner.
    remaining: dict[str, int]


class ControlResult(Struct, frozen=True, tag=True):
    call: int
    error: str | None = None
    freed: PauseReport | None = None
    #: Of the checkpoint that an update would load.
    fingerprint: str | None = None


Wait = Literal["its turn", "pages", "the vision cache", "pixels", "the encoder"]


class Waiting(Struct, frozen=True):
    waits_for: Wait
    #: Since the request, or what it waits behind, last moved.
    seconds: float


class Status(Struct, frozen=True, tag=True):
    """Every request that the leader has."""

    requests: dict[int, Waiting]


FromWorker = (
    Started
    | Progress
    | MinReduce
    | Ready
    | Failed
    | Tokens
    | Scores
    | OutOfMemory
    | NeedPixels
    | ControlResult
    | Status
)

# From a leader to the other ranks of its replica.


class Embeddings(Struct, frozen=True, array_like=True):
    """Consecutive embeddings of one image, and which of a piece's tokens they replace."""

    key: bytes
    first: int
    offsets: list[int]
    together: bool = False


class CrossAttentionSpan(Struct, frozen=True, array_like=True):
    """Consecutive tokens of a piece, and what their cross-attention sees."""

    tokens: int
    after_image: bool
    #: For each image, its pages and how many of their keys are seen.
    images: list[tuple[list[int], int]]


class ScheduledRequest(Struct, frozen=True, array_like=True):
    """One request's share of a step."""

    request_id: int
    #: The index of the first of `tokens`. The KV of all before it is in place.
    start: int
    tokens: list[int]
    #: For each layer group, the pages of indices 0 to the last of `tokens`.
    page_tables: list[list[int]]
    #: Whether these are the request's last known tokens, so that the next must be sampled.
    samples: bool
    positions: list[Position] | None = None
    embeddings: list[Embeddings] = []
    #: The tokens, from and to, whose logits are needed to score the prompt.
    scored: tuple[int, int] = (0, 0)
    cross_spans: list[CrossAttentionSpan] = []

    @property
    def is_indivisible(self) -> bool:
        return len(self.tokens) == 1 or any(
            x.together and len(x.offsets) == len(self.tokens) for x in self.embeddings
        )


class EncoderStep(Struct, frozen=True):
    """Some consecutive pieces of an image, whose pixels the leader then broadcasts."""

    image: ImageRef
    first: int
    count: int
    #: With cross-attention, where its keys and values go.
    pages: list[int] = []


class StepPlan(Struct, frozen=True):
    requests: list[ScheduledRequest]
    #: Images to drop from the vision cache, first of all.
    forget: list[bytes] = []
    encode: EncoderStep | None = None
    #: Give back the memory of free pages, before computing.
    relieve: bool = False
    #: Its tokens are still being sampled, by the step before it. The leader has them on its device.
    ahead: bool = False

    @property
    def token_count(self) -> int:
        return sum(len(piece.tokens) for piece in self.requests)

    @property
    def is_decode(self) -> bool:
        return all(
            piece.samples and len(piece.tokens) == 1 and not piece.embeddings for piece in self.requests
        )


class StepBroadcast(Struct, frozen=True):
    plan: StepPlan
    #: For each layer group, the pages whose state has changed and their states, for the ledger.
    page_changes: list[tuple[list[int], bytes]]
    #: How many requests the replica has been given since the last order.
    served: int = 0
    control: Control | None = None


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
