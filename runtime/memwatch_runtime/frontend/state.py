"""Whether the server is taking requests, and if not, why."""

from dataclasses import dataclass, field
from typing import get_args

from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.ipc.messages import Tag

TAGS: tuple[Tag, ...] = get_args(Tag)
MIXED_WEIGHTS = (
    "an update failed, and the old weights could not be restored; /update_weights_from_disk must succeed"
)


@dataclass
class ServingState:
    """The condition of the server as a whole. `Controls` and `Dispatcher` change it, and routes read it."""

    #: The checkpoint that is being served, as the operator or the last update named it.
    model_path: str
    #: Why the server will take no more requests. It is None until the server begins to stop.
    closed_because: str | None = None
    #: Whether a pause is waiting for open requests, or is being applied.
    is_pausing: bool = False
    #: The kinds of memory that a pause has released.
    released: set[Tag] = field(default_factory=set)
    #: Whether the server was paused without releasing any memory.
    is_paused_in_place: bool = False
    #: Whether a failed update may have left the weights part old and part new.
    has_mixed_weights: bool = False
    #: The leaders that have given no finite token since they last failed to, or since they got new weights.
    unverified_leaders: set[int] = field(default_factory=set)

    @property
    def released_tags(self) -> list[Tag]:
        return [tag for tag in TAGS if tag in self.released]

    @property
    def is_paused(self) -> bool:
        return self.is_paused_in_place or bool(self.released)

    @property
    def refusal(self) -> str | None:
        """Why requests are refused for the time being, or None if they are not."""
        if self.is_pausing:
            return "the server is pausing"
        if self.has_mixed_weights:
            return MIXED_WEIGHTS
        if self.released:
            return f"the server is paused, with {', '.join(self.released_tags)} released"
        return "the server is paused" if self.is_paused_in_place else None

    def check_serving(self) -> None:
        """Raises `ApiError` unless the server is taking requests."""
        if self.closed_because is not None:
            raise ApiError(503, self.closed_because)
        if (refusal := self.refusal) is not None:
            raise ApiError(503, refusal, code="paused")
