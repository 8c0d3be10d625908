"""OpenAI's API: turns a body into sequences, and their output into a reply."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from memwatch_runtime.budget.frontend import PROMPTS
from memwatch_runtime.frontend.buffers import Lease
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.formats import ChatFormat, CompletionFormat, Format, Text
from memwatch_runtime.frontend.http.json_buffer import JsonBuffer
from memwatch_runtime.frontend.http.reply import Output, Reply
from memwatch_runtime.frontend.http.responses import Json
from memwatch_runtime.frontend.http.schema import MAX_CHOICES, ChatRequest, CompletionRequest, Options, parse
from memwatch_runtime.frontend.prompts import PreparedPrompt, PromptBuilder
from memwatch_runtime.frontend.text.reasoning import Reasoning
from memwatch_runtime.frontend.text.stream import Delta, TextStream
from memwatch_runtime.ipc.messages import Scored, Token
from memwatch_runtime.settings import ReasoningName

# This is OpenAI's default for a completion. A chat may go on to the end of the context.
_DEFAULT_COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class OpenAiApi:
    """Prepares requests to `/v1/completions` and `/v1/chat/completions`."""

    #: The name under which the model is served.
    name: str
    prompts: PromptBuilder
    sampling_defaults: Json
    reasoning_parser: ReasoningName | None

    async def completion(self, body: bytearray, lease: Lease) -> Reply:
        request = await self.prompts.off_loop(parse, body, CompletionRequest, self.sampling_defaults)
        self._check(request)
        given = request.prompts()
        if len(given) * request.n > MAX_CHOICES:
            raise ApiError(
                400, f"{len(given)} prompts times n={request.n} is over {MAX_CHOICES} choices", "prompt"
            )
        inputs = await self.prompts.build(
            [(prompt, []) for prompt in given], "prompt", lease, special_tokens=True
        )
        lease.take(PROMPTS, len(inputs) * request.held_bytes)
        return self._reply(request, inputs, request.max_tokens, request.logprobs)

    async def chat(self, body: bytearray, lease: Lease) -> Reply:
        request = await self.prompts.off_loop(parse, body, ChatRequest, self.sampling_defaults)
        self._check(request)
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.for_template(vision=self.prompts.takes_images) for message in request.messages]
        text = await self.prompts.off_loop(self.prompts.render_chat, messages, request.chat_template_kwargs)
        images = [source for message in request.messages for source in message.images()]
        special_tokens = False  # A text model's template writes its own.
        if (loader := self.prompts.image_loader) is not None:
            text = loader.preamble + text
            # LLaVA's and Janus's templates leave the first token to the tokenizer.
            special_tokens = not text.startswith(self.prompts.tokenizer.named_tokens.get("bos_token", ""))
        inputs = await self.prompts.build([(text, images)], "messages", lease, special_tokens=special_tokens)
        lease.take(PROMPTS, request.held_bytes)
        parser = self.reasoning_parser if request.separate_reasoning else None
        logprobs = request.top_logprobs if request.logprobs else None
        limit = request.max_completion_tokens or request.max_tokens
        return self._reply(request, inputs, limit, logprobs, lambda: parser and Reasoning(parser, text))

    def _check(self, options: Options) -> None:
        if options.model and options.model != self.name:
            message = f"there is no model {options.model[:200]!r} here; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        self.prompts.check_ids(list(options.logit_bias), "logit_bias")

    def _reply(
        self,
        options: Options,
        inputs: list[PreparedPrompt],
        max_tokens: int | None,
        logprobs: int | None,
        reasoning: Callable[[], Reasoning | None] = lambda: None,
    ) -> Reply:
        chat, tokenizer = isinstance(options, ChatRequest), self.prompts.tokenizer
        default = None if chat else _DEFAULT_COMPLETION_TOKENS
        sequences = []
        for prepared in inputs:
            limit = self.prompts.output_limit(prepared.prompt, max_tokens, default, "max_tokens")
            sequences += [
                (prepared, options.sampling(i, limit, logprobs, tokenizer.stop_ids)) for i in range(options.n)
            ]
        outputs = [
            Output(
                TextStream(tokenizer, options.stops, continues_prompt=not chat, reasoning=reasoning()),
                len(prepared.prompt.tokens),
            )
            for prepared, _ in sequences
        ]
        reply_format = (ChatFormat if chat else CompletionFormat)(tokenizer)
        builder = _OpenAiReply(
            self.name, options, reply_format, outputs, logprobs is not None, inputs[0].warnings()
        )
        return Reply(builder, sequences)


class _ChoiceContent:
    """The content of one choice of a reply that is not streamed."""

    def __init__(self, lists: Json) -> None:
        self.text, self.thinking = JsonBuffer(str), JsonBuffer(str)
        self.logprobs = {name: JsonBuffer(list) for name in lists}


class _OpenAiReply:
    """The `ReplyBuilder` for OpenAI's routes. A stream keeps nothing, since each chunk has only new text."""

    def __init__(
        self,
        model: str,
        options: Options,
        reply_format: Format,
        outputs: list[Output],
        logprobs: bool,
        warnings: list[Json],
    ) -> None:
        # The options themselves are not kept, since they hold the request's texts and images.
        self._n, self._streams_usage = options.n, options.stream_options.include_usage
        self.outputs, self.streams = outputs, options.stream
        self._format, self._logprobs = reply_format, logprobs
        self.logprob_bytes = 0 if self.streams else reply_format.logprob_bytes
        self._kept = [] if self.streams else [_ChoiceContent(reply_format.logprobs(Delta())) for _ in outputs]
        self._head: Json = {
            "id": f"{reply_format.id_prefix}-{secrets.token_hex(12)}",
            "object": reply_format.chunk_object if options.stream else reply_format.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if warnings:
            self._head["warnings"] = warnings

    def keep(self, index: int, token: Token, delta: Delta) -> int:
        if self.streams:
            return 0
        kept = self._kept[index]
        size = kept.text.extend(delta.text) + kept.thinking.extend(delta.thinking)
        if delta.tokens:
            for name, entries in self._format.logprobs(delta).items():
                size += kept.logprobs[name].extend(entries)
        return size

    def keep_scores(self, index: int, scores: list[Scored]) -> int:
        raise TypeError("these routes do not ask for a prompt's scores")

    def whole(self) -> object:
        choices = [
            self._choice(index, kept.text, kept.thinking, kept.logprobs if self._logprobs else None)
            for index, kept in enumerate(self._kept)
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        first = self._format.opening()
        choices = (
            [{"index": i, **first, "finish_reason": None} for i in range(len(self.outputs))] if first else []
        )
        return [self._head | {"choices": [choice]} for choice in choices]

    def chunk(self, index: int, delta: Delta) -> Json:
        logprobs = self._format.logprobs(delta) if self._logprobs else None
        return self._head | {"choices": [self._choice(index, delta.text, delta.thinking, logprobs)]}

    def closing(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._streams_usage else []

    def _choice(self, index: int, text: Text, thinking: Text, logprobs: Json | None) -> Json:
        content = self._format.content(text, thinking, self.streams)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": self.outputs[index].finish}

    def _usage(self) -> Json:
        firsts = self.outputs[:: self._n]  # A prompt is counted once, whatever `n`.
        prompt, completion = sum(x.prompt_tokens for x in firsts), sum(x.tokens for x in self.outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(output.cached_tokens for output in firsts)},
        }
