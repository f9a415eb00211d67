"""The protocol of our own streams, through which `shard`, the report and a resume reach their sources."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any


class StreamStage(ABC):
    """An ``IterableDataset`` of ours that says what it reads, how it is split, and what it adds to a state.

    The names begin with an underscore, so that `shard`'s wrapper hides no attribute of the user's stream.
    """

    @abstractmethod
    def _source_streams(self) -> Sequence[Any]:
        """Returns the streams that it reads. If there are any, ``set_epoch`` is called on them and not on the stage."""

    @abstractmethod
    def _split_with(self, shard: Callable[[Any], Any]) -> Any:
        """Returns a stream of each rank's and worker's part, such as the same stage over its sharded sources."""

    def _dealt_stream(self) -> Any:
        """Returns the stream that every rank and worker reads whole to keep a part, as under `shard`, or None."""
        return None

    # For the report, in a stage that draws from several sources.

    def _source_sizes(self) -> dict[Any, int | None] | None:
        """Returns the length of each source by its name, or None if the report does not list them."""
        return None

    def _record_sources(self, log: Callable[[], deque[int] | None]) -> None:  # noqa: B027
        """Makes later iterations append the number of each item's source to ``log()``, unless that is None."""

    # For a resume, in a stage whose ``state_dict`` adds counts of its own to its sources' states.

    def _is_own_state(self, state: Any) -> bool:
        """Returns whether this stage's ``state_dict`` wrote ``state``. The next two methods are given no other."""
        return False

    def _without_counts(self, state: Any) -> Any:
        """Returns only what the user's streams have put into ``state``."""
        return state

    def _with_counts_reset(self, state: Any) -> Any:
        """Returns ``state`` with the counts that the stage has at the start of a pass."""
        return state

    def _forget_loaded_counts(self) -> None:  # noqa: B027
        """Makes the next iteration begin a new pass, although a state was loaded."""


def source_streams(stream: object) -> Sequence[Any]:
    """Returns the streams that a stage reads, and none for any other object."""
    return stream._source_streams() if isinstance(stream, StreamStage) else ()
