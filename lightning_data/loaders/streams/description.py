"""Describes a loader whose batches show only by reading it. `StreamLoader` adds the reading."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import length_hint
from typing import Any

from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.streams import reweighting
from lightning_data.loaders.streams.sharding import sharded_in, stream_of
from lightning_data.loaders.streams.split_check import SplitCheck
from lightning_data.loaders.streams.splitter import Splitter
from lightning_data.objects.parts import (
    Stateful,
    datasets_in,
    follows_epochs,
    generators_in,
    has_state,
    is_dataset,
    is_plain_iterator,
    is_torch_loader,
    overrides_iter,
    samplers_in,
)
from lightning_data.objects.stream_stage import source_streams
from lightning_data.objects.walk import attributes
from lightning_data.order.keys import derive_seed
from lightning_data.workers.config import LoaderPass, PassResults, PassSettings, StreamState
from lightning_data.workers.mix_passes import MixPlan, mixes_in


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamDescription(PreparedLoader):
    check: SplitCheck
    splitters: Sequence[Splitter] = ()
    continuous: bool = False  # its passes are windows on one iterator

    @property
    def stream(self) -> Any:
        return stream_of(self.loader)

    @property
    def workers(self) -> int:
        return self.loader.num_workers if is_torch_loader(self.loader) else 0

    @property
    def batch_size(self) -> int:
        return (self.loader.batch_size if is_torch_loader(self.loader) else None) or 1

    @property
    def outlives_passes(self) -> bool:
        """Whether the same copies of the stream are read in every pass."""
        return not self.workers or self.loader.persistent_workers

    @property
    def keeps_stream_states(self) -> bool:
        ours = self.copy is not None and not overrides_iter(self.loader)
        return ours and self.context.stage == "train" and has_state(self.stream)

    @property
    def state_holder(self) -> Stateful | None:
        """The loader or stream that has the stream's state in this process, if any."""
        if self.context.stage == "train" and self.keeps_own_state:
            return self.loader
        return self.stream if self.keeps_stream_states and not self.workers else None

    @property
    def source(self) -> Any:
        return self.splitters[0].source if len(self.splitters) == 1 else super().source

    def parts(self) -> list[Any]:
        return datasets_in(self.stream, *(splitter.source for splitter in self.splitters))

    def numbered_splitters(self) -> list[Splitter]:
        """Returns the splitters in the order that their seeds follow, which other weights for a mix do not change."""
        spare = set(self.seeds.spare)
        return [each for _, each in sorted(enumerate(self.splitters), key=lambda pair: pair[0] in spare)]

    def mix_shares(self) -> list[tuple[int, ...]]:
        return [mix.shares for mix, _ in mixes_in(self.stream)]

    def mix_plans(self, position: Position, checked: bool = False) -> list[MixPlan]:
        lasts = (self.keeps_stream_states or self.keeps_own_state) and self.outlives_passes
        return reweighting.plans(position.weights, len(self.mix_shares()), checked, lasts)

    @property
    def follows_mixes(self) -> bool:
        """Whether we are there when each pass over the stream begins, and see how far its mixes come."""
        return not self.workers if self.copy is None else not self.copy.config.reuses_one_iterator

    def held_iterators(self) -> dict[int, Any]:
        """Returns the running iterators that the stream holds, by id. One made on first use shows only here."""
        if self.context.stage != "train" or self.continuous or self.members or self.workers or has_state(self.loader):
            return {}
        parts = () if self.keeps_stream_states else self.parts()
        return {id(each): each for part in parts for each in attributes(part).values() if _is_running(each)}

    def watch_listeners(self) -> None:
        loader = self.loader
        parts = datasets_in(self.dataset) if is_torch_loader(loader) else datasets_in(self.dataset, loader)
        plain_sources = [each for part in parts for each in source_streams(part) if not is_dataset(each)]
        parts = [part for part in (*plain_sources, *parts) if not source_streams(part)]
        self.listeners.watch(parts, [(splitter.source, stream) for splitter, stream in sharded_in(loader)])

    def set_epoch(self, epoch: int, datasets: bool = True) -> None:
        loader = self.loader
        for member in self.members:
            member.set_epoch(epoch, datasets)
        if self.copy is not None:
            self.copy.follow_original()
            self.copy.passes.start_epoch(epoch)
        elif not is_torch_loader(loader):
            samplers = samplers_in(getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None))
            self.context.epoch_calls.call_set_epoch(filter(follows_epochs, samplers), epoch)
        if datasets:
            seed = derive_seed(self.seeds.shared if self.splitters else self.seeds.seed, "set_epoch", epoch)
            for splitter in self.splitters:
                splitter.seed_set_epoch(seed)
            self.watch_listeners()
            self.listeners.call_set_epoch(epoch, seed)

    def seed_epoch(self, position: Position) -> Position:
        if self.copy is not None:
            self.copy.follow_original()
        for member in self.members:
            member.seed_epoch(Position(position.epoch))
        position = position._replace(seeds=self.seeds.read())
        self.seeds.move_on()
        loader_pass = self.begin_pass(position)
        if self.copy is not None:
            self.copy.passes.model_extra_passes_on(loader_pass)
        return position

    def begin_pass(self, position: Position, start: StreamState | None = None, checked: bool = False) -> LoaderPass:
        """Gives the splitters the seeds of a pass, and returns what its workers need.

        The seed never depends on the rank: a stream that shuffles and then takes every n-th item needs the same draws.
        """
        epoch, cycle, seeds = position.epoch, position.cycle, position.seeds
        held = list(zip(seeds.held, seeds.for_streams(epoch, cycle, self.context.stage), strict=False))
        numbers = {splitter: number for number, splitter in enumerate(self.numbered_splitters())}
        for at, splitter in enumerate(self.splitters):
            number, count = numbers[splitter], self.seeds.counts[at] if at < len(self.seeds.counts) else 0
            own, held = held[:count], held[count:]
            seed, skip = derive_seed(self.seeds.shared, number, epoch, cycle), position.stream.skipped[0]
            splitter.begin_pass(seed, [each for each, _ in own], [each for _, each in own], skip)
        settings = PassSettings(
            seed=derive_seed(seeds.seed, 0 if seeds.drawn and self.workers else epoch, cycle),
            lasting_seed=self.seeds.seed if self.seeds.generator is None else self.seeds.generator.initial_seed(),
            epoch_seed=self.listeners.seed,
            epoch_calls=self.listeners.calls(),
            epoch_call_count=self.listeners.call_count,
            keeps_states=self.keeps_stream_states,
            start=start,
            mixes=self.mix_plans(position, checked),
        )
        return LoaderPass(settings, self.listeners.parts, results=PassResults(None if self.copy is None else deque()))

    def stream_generators(self) -> dict[str, Any]:
        """Returns the stream's random generators, whose states carry over from pass to pass."""
        sources = [each.source for each in self.numbered_splitters()]
        return {} if self.members else generators_in([self.stream, *sources])


def _is_running(value: object) -> bool:
    if not is_plain_iterator(value):
        return False
    return type(value).__module__ != "builtins" or bool(getattr(value, "gi_frame", length_hint(value, 1)))
