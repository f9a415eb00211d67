"""A rank's copy of a DataLoader over indexable data."""

from typing import Any

import torch

from lightning_data.loaders.indexed.index_passes import IndexPasses
from lightning_data.loaders.indexed.stand_ins import (
    SeededBatches,
    put_in_stand_ins,
)
from lightning_data.loaders.rank_copy import MAKE_ITERATOR, RankCopy, overrides_get_iterator
from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.parts import has_state
from lightning_data.workers.ahead import AheadLoaderIter
from lightning_data.workers.bad_samples.loader_iter import MendingAheadLoaderIter, MendingLoaderIter
from lightning_data.workers.fetchers import SampleFetcher
from lightning_data.workers.indexed import IndexedLoaderIter
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.processes.open_files import read_only_files
from lightning_data.workers.processes.sigterm import killed_when_terminated
from lightning_data.workers.processes.starting import drawing_on_cpu, worker_context
from lightning_data.workers.processes.worker import SampleWorker, StatefulSampleWorker
from lightning_data.workers.resident import resident_iterator


class IndexedCopy(RankCopy):
    passes: IndexPasses

    def _replace_samplers(self) -> None:
        put_in_stand_ins(self.loader, self.passes)

    def _new_iterator(self) -> RankLoaderIter:
        kind = IndexedLoaderIter if self.config.ledger is None else MendingLoaderIter
        return kind(self.loader, self.config, self.passes.take)

    def _new_kept_iterator(self) -> RankLoaderIter | None:
        parts = self.loader, self.config, self.passes.take
        if not self.passes.listeners.parts and (resident := resident_iterator(*parts)) is not None:
            return resident
        kind = AheadLoaderIter if self.config.ledger is None else MendingAheadLoaderIter
        return kind(*parts, kept=True) if self.loader.num_workers else None

    def _start_iterator(self) -> Any:
        if not overrides_get_iterator(self.loader):
            return super()._start_iterator()
        view, settings = shallow_copy(self.loader), self.passes.latest.settings
        settings = settings._replace(epoch_calls=self.passes.listeners.calls())
        fetcher = SampleFetcher(self.config.name, view.dataset, view.collate_fn, self.passes.listeners.parts, settings)
        kind = StatefulSampleWorker if has_state(view.dataset) else SampleWorker
        worker = kind(fetcher, view.worker_init_fn, read_only_files() if view.num_workers else [])
        vars(view).update(dataset=worker, collate_fn=worker.collate, worker_init_fn=worker.start)
        vars(view)["generator"] = torch.Generator().manual_seed(settings.seed)
        if view.batch_sampler is not None:
            vars(view)["batch_sampler"] = SeededBatches(self.passes.order.source.whole, self.passes)
        if view.num_workers:
            view.multiprocessing_context = worker_context(view.multiprocessing_context, self.config.options.fast_paths)
        with drawing_on_cpu(), killed_when_terminated():
            return self._remember(getattr(type(view), MAKE_ITERATOR)(view))
