"""What passes between a loader's iterators and the code that reads them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.options import DataOptions
from lightning_data.workers.jobs import Ticket, identity
from lightning_data.workers.starting import worker_context


@dataclass(eq=False)
class Plan:
    """First what the iterators need to know, then what they have to tell."""

    name: str
    options: DataOptions
    seed: int  # of workers that outlive a pass
    tickets: Callable[[bool], Iterator[Ticket]] | None = None  # starts a pass; the flag allows arrays of indices
    keep_workers: bool = False
    endless: bool = False  # a new pass follows each one
    own_threads: bool = False  # the loader may fetch from threads of its own
    own_iterator: bool = False  # such a one may save and restore its samplers, whose position is ours
    wrapped: bool = False  # by a strategy
    listeners: Sequence[Any] = ()
    wrap_init: Callable[[Any], Any] = identity
    epoch: int = 0
    pass_seed: int = 0

    replaced: int = 0
    dropped: int = 0
    error: Exception | None = None  # some wrappers swallow it
    delivered: deque[tuple[Any, int | None]] | None = None  # batches and their sizes, if asked for

    def job_fields(self, loader: DataLoader[Any]) -> dict[str, Any]:
        return {
            "name": self.name,
            "dataset": loader.dataset,
            "collate_fn": loader.collate_fn,
            "worker_init_fn": loader.worker_init_fn and self.wrap_init(loader.worker_init_fn),
            "listeners": self.listeners,
            "epoch": self.epoch,
            "fast": self.options.fast_paths,
        }

    def context(self, loader: DataLoader[Any]) -> Any:
        return worker_context(loader.multiprocessing_context, self.options.fast_paths)
