"""The sequences of one HTTP request, as their tokens come back."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence

from memwatch_runtime.errors import ApiError
from memwatch_runtime.messages import Token


class Job:
    """Whoever gets one must `close` it."""

    def __init__(self, ids: Sequence[int], abort: Callable[[int, str], None]) -> None:
        self._ids, self._abort = ids, abort
        self._unfinished = {request_id: index for index, request_id in enumerate(ids)}
        #: Bounded by the tokens that were asked for, so a slow reader never holds a worker up.
        self.inbox: asyncio.Queue[Token | ApiError] = asyncio.Queue()

    async def tokens(self) -> AsyncIterator[tuple[int, Token]]:
        """Each sequence's index with its next token, until all have finished."""
        while self._unfinished:
            token = await self.inbox.get()
            if isinstance(token, ApiError):
                raise token
            if token.request_id in self._unfinished:
                index = self._unfinished[token.request_id]
                if token.finish:
                    del self._unfinished[token.request_id]
                if token.finish == "error":
                    raise ApiError(
                        500, "the model's output is not finite; its weights or --dtype may overflow"
                    )
                yield index, token

    def finish(self, index: int, outcome: str = "stop") -> None:
        self._unfinished.pop(self._ids[index], None)
        self._abort(self._ids[index], outcome)

    def close(self) -> None:
        for index in range(len(self._ids)):
            self.finish(index, "abort")
