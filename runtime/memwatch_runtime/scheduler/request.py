"""A request as its leader knows it."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import pairwise

from memwatch_runtime.ipc.messages import (
    CrossAttentionSpan,
    Embeddings,
    ImageRef,
    Position,
    Prompt,
    SamplingParams,
    ScheduledRequest,
)


class Request:
    def __init__(self, request_id: int, prompt: Prompt, sampling: SamplingParams) -> None:
        self.id, self.prompt, self.sampling = request_id, prompt, sampling
        self.prompt_length = len(prompt.tokens)
        #: The prompt, then the output so far.
        self.tokens = list(prompt.tokens)
        #: The same for the prefix cache, with an image's whole hash in each of its slots.
        self.keys = list(prompt.tokens)
        for image in prompt.images:
            marker = -1 - int.from_bytes(image.key)
            for slot in image.slots:
                self.keys[slot] = marker
        #: The images that it attends to for as long as it runs.
        self.attended = [image for image in prompt.images if image.keys]
        if self.attended and self.attended[0].slots[0] > 0:  # The tokens before the first see them all.
            self.keys[0] = -1 - int.from_bytes(
                b"".join([b"%d" % self.keys[0], *(x.key for x in self.attended)])
            )
        #: How many leading tokens have their KV in the pool.
        self.computed = 0
        #: How many the prefix cache supplied when the request was first admitted.
        self.cached_tokens: int | None = None
        #: How many of the prompt's tokens have been scored.
        self.scored = 0
        self.moved_at = time.monotonic()
        # Under M-RoPE an image takes fewer positions than tokens, so the output's lag behind its indices.
        self._shift = max(map(max, prompt.positions)) + 1 - self.prompt_length if prompt.positions else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def next_scored(self) -> int | None:
        """The first token whose logits are still needed to score the prompt."""
        after = self.sampling.score_prompt_after
        index = None if after is None else after + self.scored
        return index if index is not None and index < self.prompt_length - 1 else None

    @property
    def cacheable(self) -> int:
        """How many tokens the prefix cache may supply: none whose logits are needed."""
        return len(self.tokens) - 1 if self.next_scored is None else self.next_scored

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.keys.append(token)

    def images_ahead(self) -> list[ImageRef]:
        return self.attended or [image for image in self.prompt.images if image.slots[-1] >= self.computed]

    def piece(
        self, count: int, page_tables: list[list[int]], cross_tables: Mapping[bytes, list[int]]
    ) -> ScheduledRequest:
        start, end = self.computed, self.computed + count
        embeddings = []
        for image in () if self.attended else self.images_ahead():
            first, last = bisect_left(image.slots, start), bisect_left(image.slots, end)
            if first < last:
                offsets = [slot - start for slot in image.slots[first:last]]
                embeddings.append(Embeddings(image.key, first, offsets, image.together))
        scored = (0, 0)
        if (index := self.next_scored) is not None and index < end:
            scored = (index - start, min(end, self.prompt_length - 1) - start)
        tokens, samples = self.tokens[start:end], count == self.pending
        positions, cross_spans = self._positions(start, end), self._sights(start, end, cross_tables)
        return ScheduledRequest(
            self.id, start, tokens, page_tables, samples, positions, embeddings, scored, cross_spans
        )

    def piece_ahead(
        self, page_tables: list[list[int]], cross_tables: Mapping[bytes, list[int]]
    ) -> ScheduledRequest:
        """For the token that is being sampled now, which the device will fill in."""
        at = len(self.tokens)
        positions, cross_spans = self._positions(at, at + 1), self._sights(at, at + 1, cross_tables)
        return ScheduledRequest(self.id, at, [0], page_tables, True, positions, cross_spans=cross_spans)

    def _sights(self, start: int, end: int, tables: Mapping[bytes, list[int]]) -> list[CrossAttentionSpan]:
        """A token sees the latest image, and those directly before that one.

        Tokens before the first image see every image, padding and all, as they do in transformers.
        """
        if not self.attended:
            return []
        places, cross_spans = [image.slots[0] for image in self.attended], []
        for first, last in pairwise([start, *(place for place in places if start < place < end), end]):
            passed = bisect_right(places, first)
            oldest = next((i for i in reversed(range(1, passed)) if places[i - 1] + 1 < places[i]), 0)
            seen = self.attended[oldest:passed] or self.attended
            images = [(tables[x.key], x.keys[0] if passed else x.keys[1]) for x in seen if x.keys]
            cross_spans.append(CrossAttentionSpan(last - first, passed > 0, images))
        return cross_spans

    def _positions(self, start: int, end: int) -> list[Position] | None:
        if self.prompt.positions is None:
            return None
        later = range(max(start, self.prompt_length) + self._shift, end + self._shift)
        return self.prompt.positions[start:end] + [(at, at, at) for at in later]
