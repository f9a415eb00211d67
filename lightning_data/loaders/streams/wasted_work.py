"""Notes in the report where more workers would not make a stream faster."""

from lightning_data.loaders.streams.description import StreamDescription
from lightning_data.workers.config import StreamState


class IdleWorkers:
    """Counts the workers that give no batch. They take turns, so that is known when one gives its second."""

    def __init__(self, loader: StreamDescription, from_start: bool) -> None:
        self._stats, self._workers = loader.context.stats, loader.workers
        self._counts = from_start and loader.workers > 1 and not (loader.continuous or loader.keeps_own_state)
        self._splitters = loader.splitters
        self._turns: set[int] = set()

    def batch(self, state: StreamState | None) -> None:
        if state is None:  # the batch cannot be traced to its worker
            self._counts = False
        elif self._counts and state.turn in self._turns:
            self.end()
        elif self._counts:
            self._turns.add(state.turn)

    def end(self) -> None:
        counts, self._counts = self._counts, False
        if not (counts and self._turns) or any(each.workers_take_turns for each in self._splitters):
            return  # where `shard` deals items out to the workers, one is idle only in a stream of very few batches
        if idle := self._workers - len(self._turns):
            self._stats.idle_workers = idle
            self._stats.notes["idle workers"] = (
                f"{idle} of a rank's {self._workers} workers gave no batch. A stream that is split by files needs at"
                " least one file for each worker of each rank."
            )


def note_repeated_work(loader: StreamDescription) -> None:
    """Notes it if each rank or worker reads a whole stream and keeps its share, as far as its items show."""
    stats, readers = loader.context.stats, []
    if loader.context.replicas > 1 and any(each.deals_items for each in loader.splitters):
        readers.append("rank")
    if loader.workers > 1 and any(each.workers_take_turns for each in loader.splitters):
        readers.append("worker")
    stats.repeats_work = bool(readers)
    if not readers:  # the stream may since have been found to split itself
        stats.notes.pop("repeated work", None)
    else:
        stats.notes["repeated work"] = f"Every {' and '.join(readers)} reads the whole stream, and keeps its own share."
