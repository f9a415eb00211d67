"""Seeds the batches of a loader that has an iterator class of its own, such as torchdata's."""

from contextlib import nullcontext
from typing import Any

from torch.utils.data import get_worker_info

from lightning_data.randomness.global_rng import seed_globals
from lightning_data.workers.errors import name_samples
from lightning_data.workers.fetchers import SeededIndices
from lightning_data.workers.processes.worker import WorkerJob


class SeededDataset(WorkerJob):
    """Stands in for the dataset in such an iterator. It seeds each batch, and changes nothing else."""

    def start_worker(self, worker: int) -> None:
        """Is the loader's ``worker_init_fn``. ``get_worker_info().dataset`` becomes the user's own again."""
        object.__setattr__(get_worker_info(), "dataset", self.fetcher.dataset)  # the info is read-only
        self.enter_process(worker)
        self.initialise(worker)

    def collate(self, samples: Any) -> Any:
        """Is the loader's ``collate_fn``, so that the user's travels to a spawned worker with the dataset."""
        return self.fetcher.collate_fn(samples)

    def __getitems__(self, indices: Any) -> Any:
        fetcher, request = self.fetcher, indices.request if isinstance(indices, SeededIndices) else None
        if request is not None:
            if request.settings is not None and request.settings != fetcher.settings:
                fetcher.begin_pass(request.settings)
            if fetcher.worker is not None:
                seed_globals(request.seed)
        try:
            with nullcontext() if request is None else fetcher.seeded_generators(request):
                if fetcher.has_getitems():
                    return fetcher.read_many(list(indices))
                return [fetcher.read(index) for index in indices]
        except Exception as error:
            fetcher.note(error, f"loading {name_samples(indices)}")
            raise

    def __getitem__(self, index: Any) -> Any:
        return self.fetcher.dataset[index]

    def __len__(self) -> int:
        return len(self.fetcher.dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "fetcher" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.fetcher.dataset, name)


class StatefulSeededDataset(SeededDataset):
    """Also has the dataset's state. From Python 3.12 on, torchdata does not see it through ``__getattr__``."""

    def state_dict(self) -> Any:
        return self.fetcher.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.fetcher.dataset.load_state_dict(state)
