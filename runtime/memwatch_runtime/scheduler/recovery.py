"""What to try after a step has run out of memory. Integers only, on the leader.

The batch is halved until the failure goes away or one request is left, whose share then shrinks.
A request, or an image, is given up only when its smallest step has failed twice.
"""

from dataclasses import dataclass

from memwatch_runtime.ipc.messages import EncoderStep, StepPlan

# After this many good steps, a limit that a failure set is doubled.
_STEPS_TO_GROW = 16


@dataclass(frozen=True)
class StepLimits:
    """Narrows one step."""

    #: Only these requests run, and none is admitted.
    only: frozenset[int] | None = None
    tokens: int | None = None
    image_tiles: int | None = None
    #: Give up the caches first.
    relieve: bool = False


class OomRecovery:
    def __init__(self, chunk: int, image_tiles: int) -> None:
        self._usual = {"tokens": chunk, "image_tiles": image_tiles}
        self._narrowed: dict[str, int] = {}
        #: Groups of requests that have yet to pass a step of their own. The last goes next.
        self._suspects: list[frozenset[int]] = []
        #: The request or image whose smallest step has failed once.
        self._warned: int | bytes | None = None
        self._relieve, self._good_steps = False, 0

    @property
    def is_searching(self) -> bool:
        return bool(self._suspects)

    def limits(self) -> StepLimits:
        relieve, self._relieve = self._relieve, False
        only = self._suspects[-1] if self._suspects else None
        return StepLimits(only, self._narrowed.get("tokens"), self._narrowed.get("image_tiles"), relieve)

    def passed(self, plan: StepPlan) -> None:
        if self._suspects:
            self._suspects.pop()
        if self._warned is not None and self._warned in (
            plan.encode and plan.encode.image.key,
            *(piece.request_id for piece in plan.requests),
        ):
            self._warned = None
        self._good_steps += 1
        if self._narrowed and self._good_steps % _STEPS_TO_GROW == 0:
            doubled = {name: 2 * limit for name, limit in self._narrowed.items()}
            self._narrowed = {name: limit for name, limit in doubled.items() if limit < self._usual[name]}

    def failed(self, plan: StepPlan) -> int | None:
        """Returns the request that must be given up, if there is one."""
        ids = [piece.request_id for piece in plan.requests]
        if self._suspects:
            self._suspects.pop()
        if len(ids) > 1:
            self._relieve, self._good_steps = True, 0
            self._suspects += [frozenset(ids[len(ids) // 2 :]), frozenset(ids[: len(ids) // 2])]
            return None
        if self._is_hopeless(ids[0], "tokens", 1 if plan.requests[0].is_indivisible else plan.token_count):
            return ids[0]
        self._suspects.append(frozenset(ids))
        return None

    def failed_to_encode(self, work: EncoderStep) -> bool:
        """Returns whether the image must be given up."""
        return self._is_hopeless(work.image.key, "image_tiles", work.count)

    def _is_hopeless(self, culprit: int | bytes, limit: str, size: int) -> bool:
        self._relieve, self._good_steps = True, 0
        if size > 1:
            self._narrowed[limit] = max(1, size // 4)
        elif self._warned != culprit:
            self._warned = culprit
        else:
            self._warned = None
            self._narrowed.pop(limit, None)  # The others were not to blame.
            return True
        return False
