"""The kinds of request that a server is driven with. Each is small, and exercises one path."""

from __future__ import annotations

import base64
import io
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from PIL import Image

from memwatch.leaks.endpoint import Endpoint, Stage
from memwatch.leaks.hunt import Kind

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_CLIENTS = 8
# A fixed few, since a tokenizer keeps each new word in a native cache that takes thousands to fill.
_WORDS = ("sun", "sea", "red", "oak", "cat", "dog", "day", "ice", "map", "tea", "fox", "sky", "hat", "pen")
Request = Callable[[], object]


def as_kind(name: str, request: Request, clients: int = _CLIENTS) -> Kind:
    def send(count: int) -> None:
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(lambda _: request(), range(count)))

    return Kind(name, send)


class Traffic:
    def __init__(self, endpoint: Endpoint, model: str, longest_output: int = 200) -> None:
        self._endpoint, self._model, self._longest = endpoint, model, longest_output
        self._random = random.Random()

    def generation(self) -> dict[str, Request]:
        """What any OpenAI-compatible server may take. The plainest come first, since they name a trigger."""
        call, text, chat = self._endpoint.call, self._completion, self._chat
        repeated = text()
        sampling = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "stop": ["\n\n"], "n": 2}
        return {
            "completion": lambda: call(COMPLETIONS, text()),
            "repeated prompt": lambda: call(COMPLETIONS, repeated),
            "chat": lambda: call(CHAT, chat()),
            "stream: completion": lambda: call(COMPLETIONS, text(stream=True)),
            "stream: chat": lambda: call(CHAT, chat(stream=True, stream_options={"include_usage": True})),
            "sampling options": lambda: call(
                COMPLETIONS, text(**sampling, seed=self._random.getrandbits(31))
            ),
            "logprobs": lambda: call(COMPLETIONS, text(logprobs=5)),
            "hang-up: uploading": partial(self._hang_up, "upload"),
            "hang-up: waiting": partial(self._hang_up, "waiting"),
            "hang-up: streaming": partial(self._hang_up, "stream"),
            "rejected: malformed": lambda: call(
                COMPLETIONS, f'{{"prompt": "{self._prompt()}'.encode(), refusal=True
            ),
            "rejected: bad option": lambda: call(COMPLETIONS, text(temperature=-1), refusal=True),
            "rejected: too long": lambda: call(COMPLETIONS, text(max_tokens=2**30), refusal=True),
        }

    def images(self) -> dict[str, Request]:
        return {
            "image": lambda: self._endpoint.call(CHAT, self._with_image(self._picture())),
            "rejected: bad image": lambda: self._endpoint.call(
                CHAT, self._with_image(self._picture()[:60]), refusal=True
            ),
        }

    def memwatch_only(self) -> dict[str, Request]:
        call = self._endpoint.call
        scored = {"sampling_params": {"max_new_tokens": 1}, "return_logprob": True, "logprob_start_len": 0}
        return {
            "prompt logprobs": lambda: call("/generate", {"text": self._prompt(), **scored}),
            "rejected: unknown route": lambda: call(f"/v1/{self._random.getrandbits(64):x}", refusal=True),
            "monitoring": lambda: [call(path, method="GET") for path in ("/health", "/v1/models", "/memory")],
        }

    def _prompt(self, words: int = 17) -> str:
        """Unique, and by default long enough to fill a page of KV."""
        return " ".join(self._random.choices(_WORDS, k=words))

    def _completion(self, **options: Any) -> dict[str, Any]:
        return {"model": self._model, "prompt": self._prompt(), "max_tokens": 2, "temperature": 0} | options

    def _chat(self, content: Any = None, **options: Any) -> dict[str, Any]:
        messages = [{"role": "user", "content": content or self._prompt(7)}]
        return {"model": self._model, "messages": messages, "max_tokens": 2, "temperature": 0} | options

    def _hang_up(self, stage: Stage) -> None:
        body = self._completion(max_tokens=self._longest, ignore_eos=True, stream=stage != "upload")
        if stage == "waiting" and self._random.random() < 0.5:  # A stream's head comes before any token.
            self._endpoint.hang_up(COMPLETIONS, body, "head")
        else:
            self._endpoint.hang_up(COMPLETIONS, body | {"stream": stage == "stream"}, stage)

    def _picture(self) -> bytes:
        size = self._random.randint(32, 320), self._random.randint(32, 320)
        image = Image.frombytes("RGB", (8, 8), self._random.randbytes(192)).resize(
            size, Image.Resampling.NEAREST
        )
        image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def _with_image(self, file: bytes) -> dict[str, Any]:
        url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
        return self._chat(
            [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
        )
