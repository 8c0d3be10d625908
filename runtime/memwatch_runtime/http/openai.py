"""From an OpenAI request body to the sequences that the worker will generate."""

from dataclasses import dataclass
from functools import partial

from memwatch_runtime.dispatcher import Dispatcher
from memwatch_runtime.errors import ApiError
from memwatch_runtime.http.formats import ChatFormat, CompletionFormat
from memwatch_runtime.http.reply import Generation
from memwatch_runtime.http.schema import MAX_CHOICES, ChatRequest, CompletionRequest, Options, parse
from memwatch_runtime.text.stream import TextStream
from memwatch_runtime.text.tokenizer import Tokenizer

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's. A chat may go on to the end of the context.


@dataclass(frozen=True)
class OpenAiApi:
    """Its methods tokenise, so they run off the event loop."""

    name: str
    tokenizer: Tokenizer
    context_length: int
    vocab_size: int
    dispatcher: Dispatcher

    def completion(self, body: bytes) -> Generation:
        request = parse(body, CompletionRequest)
        self._check(request)
        given = request.prompts()
        if len(given) * request.n > MAX_CHOICES:
            raise ApiError(
                400, f"{len(given)} prompts times n={request.n} is over {MAX_CHOICES} choices", "prompt"
            )
        prompts = [self._tokens(prompt, "prompt") for prompt in given]
        return self._generation(request, prompts, request.max_tokens, request.logprobs)

    def chat(self, body: bytes) -> Generation:
        request = parse(body, ChatRequest)
        self._check(request)
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.for_template() for message in request.messages]
        prompt = self._tokens(self.tokenizer.render_chat(messages, request.chat_template_kwargs), "messages")
        logprobs = request.top_logprobs if request.logprobs else None
        return self._generation(
            request, [prompt], request.max_completion_tokens or request.max_tokens, logprobs
        )

    def _check(self, options: Options) -> None:
        if options.model and options.model != self.name:
            message = f"there is no model {options.model[:200]!r} here; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        self._check_ids(list(options.logit_bias), "logit_bias")

    def _check_ids(self, ids: list[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise ApiError(400, f"{param} has a token id outside 0 to {self.vocab_size - 1}", param)

    def _tokens(self, prompt: str | list[int], param: str) -> list[int]:
        if isinstance(prompt, str):
            # Tokenising costs some 100 bytes a character, so what cannot fit is refused before it.
            if len(prompt) > self.context_length * self.tokenizer.longest_token:
                raise self._too_long(f"the prompt has {len(prompt)} characters", param)
            # A chat template writes its own special tokens.
            prompt = self.tokenizer.encode(prompt, special_tokens=param == "prompt")
        if not prompt:
            raise ApiError(400, "the prompt is empty", param)
        if len(prompt) >= self.context_length:
            raise self._too_long(f"the prompt has {len(prompt)} tokens", param)
        self._check_ids(prompt, param)
        return prompt

    def _too_long(self, what: str, param: str) -> ApiError:
        message = f"{what}, but the context length is {self.context_length} tokens, output included"
        return ApiError(400, message, param, "context_length_exceeded")

    def _generation(
        self, options: Options, prompts: list[list[int]], max_tokens: int | None, logprobs: int | None
    ) -> Generation:
        chat, sequences = isinstance(options, ChatRequest), []
        for prompt in prompts:
            room = self.context_length - len(prompt)
            if max_tokens is not None and max_tokens > room:
                raise self._too_long(
                    f"the prompt has {len(prompt)} tokens and max_tokens is {max_tokens}", "max_tokens"
                )
            limit = max_tokens or (room if chat else min(room, _DEFAULT_COMPLETION_TOKENS))
            sequences += [
                (prompt, options.sampling(i, limit, logprobs, self.tokenizer.stop_ids))
                for i in range(options.n)
            ]
        return Generation(
            model=self.name,
            options=options,
            format=(ChatFormat if chat else CompletionFormat)(self.tokenizer),
            prompt_tokens=sum(map(len, prompts)),
            with_logprobs=logprobs is not None,
            streams=[TextStream(self.tokenizer, options.stops, continues_prompt=not chat) for _ in sequences],
            submit=partial(self.dispatcher.submit, sequences),
        )
