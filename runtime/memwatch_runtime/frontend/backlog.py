"""Limits how much is sent to each leader at once, since a leader's queue counts against its budget."""

from collections import OrderedDict
from collections.abc import Iterator

from memwatch_runtime.ipc.messages import Submit
from memwatch_runtime.settings import queued_tokens

# The memory that a leader needs for a request apart from its lists, counted in tokens.
_REQUEST_TOKENS = 64


class Backlog:
    """Requests that wait in the front end until one replica's scheduler has room."""

    def __init__(self, pool_tokens: int) -> None:
        self._room = queued_tokens(pool_tokens)
        self._waiting: OrderedDict[int, Submit] = OrderedDict()
        #: The size in tokens of each request that the leader has, by id.
        self.sent: dict[int, int] = {}
        #: The number of prompt tokens in the requests that have not been sent.
        self.waiting_tokens = 0

    def add(self, submit: Submit) -> None:
        self._waiting[submit.request_id] = submit
        self.waiting_tokens += len(submit.prompt.tokens)

    def remove(self, request_id: int) -> None:
        """Forgets a request, whether it is waiting or has been sent."""
        if request_id in self._waiting:
            self._take(request_id)
        self._room += self.sent.pop(request_id, 0)

    def due(self) -> Iterator[Submit]:
        """Yields the requests that the leader has room for, oldest first, and counts them as sent."""
        while self._waiting:
            submit = next(iter(self._waiting.values()))
            sampling = submit.sampling
            size = len(submit.prompt.tokens) + 2 * (len(sampling.logit_bias) + len(sampling.stop_token_ids))
            size += len(submit.output) + _REQUEST_TOKENS
            if size > self._room:
                return
            self.sent[submit.request_id] = size
            self._room -= size
            yield self._take(submit.request_id)

    def _take(self, request_id: int) -> Submit:
        submit = self._waiting.pop(request_id)
        self.waiting_tokens -= len(submit.prompt.tokens)
        return submit
