"""A rank's copy of a DataLoader over indexable data."""

from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.indexed.index_queue import IndexQueue
from lightning_data.loaders.indexed.rank_order import DealtPass, RankOrder
from lightning_data.loaders.indexed.stand_ins import RankBatchSampler, RankSampler, SeededBatches, StandIn
from lightning_data.loaders.rank_copy import MAKE_ITERATOR, Passes, RankCopy, has_own_iterator
from lightning_data.loaders.seeds import EpochSeeds
from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.parts import has_own_iter, has_state
from lightning_data.order.keys import mix
from lightning_data.order.layout import Tail
from lightning_data.order.tails import cut_again, fill
from lightning_data.workers.ahead import AheadLoaderIter
from lightning_data.workers.bad_samples.loader_iter import MendingAheadLoaderIter, MendingLoaderIter
from lightning_data.workers.config import LoaderPass, PassSettings
from lightning_data.workers.fetchers import SampleFetcher
from lightning_data.workers.indexed import IndexedLoaderIter
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.processes.open_files import read_only_files
from lightning_data.workers.processes.sigterm import killed_when_terminated
from lightning_data.workers.processes.starting import drawing_on_cpu, worker_context
from lightning_data.workers.processes.worker import SampleWorker, StatefulSampleWorker
from lightning_data.workers.resident import resident_iterator


class IndexPasses(Passes):
    """Gives the passes of an order their seeds."""

    def __init__(self, loader: DataLoader[Any], order: RankOrder, listeners: EpochListeners, context: Context) -> None:
        super().__init__(listeners)
        self.order, self._context = order, context
        self.hides_states = has_own_iterator(loader)  # such a one saves its samplers, whose position is ours
        self._evaluates = context.stage in ("val", "test") and not has_own_iter(loader)
        self._spares = 0
        self._spare_epoch: int | None = None  # set once passes follow one another without regard to epochs

    def run_on(self) -> None:
        self._spare_epoch = 0

    def begin_epoch(self) -> None:
        self._spares *= self._spare_epoch is not None

    @property
    def shows_opening(self) -> bool:
        """The loader's length counts an opening step, since users divide their sums by that."""
        return self._evaluates and self.order.has_opening

    def steps(self) -> int | None:
        steps = self.order.steps()
        return steps and steps + self.shows_opening

    def link(
        self, dealt: DealtPass, epoch: int, cycle: int, number: int = 0, followed: bool = True
    ) -> tuple[LoaderPass, IndexQueue]:
        return self._link(dealt, self.order.seeds, epoch, cycle, number, followed)

    def guess(self, epoch: int, seeds: EpochSeeds, tail: Tail) -> LoaderPass:
        return self._link(self.order.deal_ahead(epoch, seeds, tail), seeds, epoch, 0, 0, followed=False)[0]

    def _link(
        self, dealt: DealtPass, seeds: EpochSeeds, epoch: int, cycle: int, number: int, followed: bool
    ) -> tuple[LoaderPass, IndexQueue]:
        context = self._context
        seed = mix(seeds.seed, "fetch", context.rank)
        # Validations compare like with like, so they have the same augmentation in every epoch.
        key = mix(seed, epoch if context.stage == "train" else 0, cycle)
        settings = PassSettings(
            seed=mix(seed, epoch if context.stage == "train" or context.seeds.version == 1 else 0, cycle, "workers"),
            lasting_seed=seed,
            epoch_seed=self.listeners.seed,
            epoch_calls=self.listeners.calls(),
            epochs_told=self.listeners.times_told,
            generator_keys={
                path: mix(each, epoch, cycle, context.rank) for path, each in seeds.dataset_digests.items()
            },
            spares=dealt.spares,
        )
        queue = IndexQueue(dealt.plans, key, number, self.order.is_computed, followed)
        return LoaderPass(settings, self.listeners.parts, queue.requests), queue

    def take(self) -> LoaderPass:
        return super().take() if self._spare_epoch is None else self.spare()

    def spare(self) -> LoaderPass:
        """Beside the Trainer's evaluation it has equal batches on all ranks, as on stock Lightning."""
        order, opens, pads = self.order, self.shows_opening, self._evaluates and not self._context.own_loop
        epoch, cycle = order.epoch if self._spare_epoch is None else self._spare_epoch, -self._spares
        self._spares += 1
        dealt = order.deal_spare(epoch, cycle, Tail.PAD if pads and not opens else order.tail)
        if pads and opens:
            dealt = dealt._replace(plans=cut_again(dealt.plans, order.layout, fill))
        return self.link(dealt, epoch, cycle, followed=False)[0]


class IndexedCopy(RankCopy):
    passes: IndexPasses

    def _replace_samplers(self) -> None:
        order, own = self.passes.order, vars(self.loader)
        source = order.source
        if own.get("sampler") is source.sampler:
            own["sampler"] = order.sampler
        if not order.dealt and not has_own_iter(self.loader) and not has_own_iterator(self.loader):
            if not order.split_on_stock:
                return  # only our iterator reads them
            if source.batcher is not None:  # all batches are this rank's, so the user's class can make them
                own["batch_sampler"] = order.batcher = shallow_copy(source.batcher)
                order.batcher.sampler = RankSampler(order.sampler, self.passes)
                own["sampler"] = order.batcher.sampler if own["sampler"] is order.sampler else own["sampler"]
                return
        whole: StandIn
        if source.slot == "sampler":
            whole = RankSampler(order.sampler, self.passes)
        else:
            inner = order.sampler if source.batcher is not None else getattr(source.whole, "sampler", None)
            parts = {} if inner is None else {"sampler": RankSampler(inner, self.passes)}
            kind = RankBatchSampler if isinstance(source.whole, BatchSampler) else StandIn
            whole = kind(source.whole, self.passes, **parts)
            if parts and own.get("sampler") is inner:
                own["sampler"] = parts["sampler"]
        own[source.slot] = whole
        if source.repeater is not None:  # the loader reads its length through it
            wrapper, name = source.repeater
            endless = own[source.slot] = shallow_copy(wrapper)
            vars(endless)[name] = whole

    def release(self) -> None:
        self.passes.order.listeners.release()
        super().release()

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
        if not has_own_iterator(self.loader):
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
