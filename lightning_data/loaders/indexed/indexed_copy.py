"""Defines a rank's copy of a DataLoader over indexable data."""

from typing import Any

import torch

from lightning_data.loaders.indexed.index_passes import IndexPasses
from lightning_data.loaders.indexed.stand_ins import SeededBatches, put_in_stand_ins
from lightning_data.loaders.rank_copy import RankCopy, overrides_get_iterator
from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.parts import has_state
from lightning_data.workers.fetchers import Fetcher
from lightning_data.workers.indexed import IndexedLoaderIter
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.own_iterators import SeededDataset, StatefulSeededDataset
from lightning_data.workers.processes.open_files import read_only_files
from lightning_data.workers.processes.sigterm import killed_when_terminated
from lightning_data.workers.processes.starting import drawing_on_cpu, worker_context
from lightning_data.workers.static.resident import resident_iterator
from lightning_data.workers.torch_names import MAKE_ITERATOR


class IndexedCopy(RankCopy):
    passes: IndexPasses

    def _replace_samplers(self) -> None:
        put_in_stand_ins(self.loader, self.passes)

    def _new_iterator(self, static: bool = False) -> RankLoaderIter:
        return IndexedLoaderIter(self.loader, self.config, self.passes.take, static)

    def _new_iterator_to_keep(self) -> RankLoaderIter | None:
        resident = (
            None if self.passes.listeners.parts else resident_iterator(self.loader, self.config, self.passes.take)
        )
        return super()._new_iterator_to_keep() if resident is None else resident

    def _start_iterator(self) -> Any:
        return self._start_own_iterator() if overrides_get_iterator(self.loader) else super()._start_iterator()

    def _start_own_iterator(self) -> Any:
        """Starts the subclass's own iterator, on a copy of the loader whose dataset seeds each batch."""
        view, settings = shallow_copy(self.loader), self.passes.latest.settings
        settings = settings._replace(epoch_calls=self.passes.listeners.calls())
        fetcher = Fetcher(self.config.name, view.dataset, view.collate_fn, self.passes.listeners.parts, settings)
        fetcher.draws = self.config.draws
        kind = StatefulSeededDataset if has_state(view.dataset) else SeededDataset
        seeded = kind(fetcher, view.worker_init_fn, read_only_files() if view.num_workers else [])
        vars(view).update(dataset=seeded, collate_fn=seeded.collate, worker_init_fn=seeded.start_worker)
        vars(view)["generator"] = torch.Generator().manual_seed(settings.seed)
        if view.batch_sampler is not None:
            vars(view)["batch_sampler"] = SeededBatches(self.passes.order.source.whole, self.passes)
        if view.num_workers:
            view.multiprocessing_context = worker_context(view.multiprocessing_context, self.config.options.fast_paths)
        with drawing_on_cpu(), killed_when_terminated():
            return self._remember(getattr(type(view), MAKE_ITERATOR)(view))
