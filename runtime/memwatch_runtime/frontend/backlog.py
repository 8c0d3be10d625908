"""Keeps requests in the front end until their leader has room: its queue counts against its budget."""

from collections import OrderedDict
from collections.abc import Iterator

from memwatch_runtime.ipc.messages import Submit
from memwatch_runtime.settings import queued_tokens

_REQUEST_TOKENS = 64  # What a request costs, apart from its lists.


class Backlog:
    """One leader's."""

    def __init__(self, pool_tokens: int) -> None:
        self._room = queued_tokens(pool_tokens)
        self._waiting: OrderedDict[int, Submit] = OrderedDict()
        #: The size of each request that the leader has.
        self.sent: dict[int, int] = {}
        self.waiting_tokens = 0

    def add(self, submit: Submit) -> None:
        self._waiting[submit.request_id] = submit
        self.waiting_tokens += len(submit.prompt.tokens)

    def remove(self, request_id: int) -> None:
        if request_id in self._waiting:
            self._take(request_id)
        self._room += self.sent.pop(request_id, 0)

    def due(self) -> Iterator[Submit]:
        """Those that can go now, oldest first. They count as sent."""
        while self._waiting:
            submit = next(iter(self._waiting.values()))
            sampling = submit.sampling
            size = len(submit.prompt.tokens) + 2 * (len(sampling.logit_bias) + len(sampling.stop_token_ids))
            size += len(submit.output)
            if size + _REQUEST_TOKENS > self._room:
                return
            self.sent[submit.request_id] = size + _REQUEST_TOKENS
            self._room -= size + _REQUEST_TOKENS
            yield self._take(submit.request_id)

    def _take(self, request_id: int) -> Submit:
        submit = self._waiting.pop(request_id)
        self.waiting_tokens -= len(submit.prompt.tokens)
        return submit
