"""The global order of one indexable loader, epoch by epoch, and this rank's share of it."""

import itertools
from collections import Counter
from collections.abc import Container, Iterator
from itertools import chain, islice, tee
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from lightning_data.loaders.drawing import Draw, computed_order
from lightning_data.loaders.index_source import IndexSource
from lightning_data.loaders.lap import Lap
from lightning_data.objects.copies import trial_copy
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import follows_epochs, generators_in, samplers_in
from lightning_data.order.dealing import count_steps, deal
from lightning_data.order.keys import mix
from lightning_data.order.layout import Layout, Tail
from lightning_data.order.tails import cut_again, fill, opening_size
from lightning_data.randomness import generators
from lightning_data.workers.jobs import Ticket

_PREFIX_INDICES, _PREFIX_BATCHES = 1024, 16  # what ranks compare
_HEAD = 8  # entries by which a resumed pass is recognised
_CYCLE_EPOCHS = 1_000_003
_COMPARABLE = 10**6


class Ordering:
    def __init__(self, source: IndexSource, dataset: object, decoy: object) -> None:
        self.source = source
        self._stand_in: Any = None  # for the user's sampler
        self._dataset, self._decoy = dataset, decoy
        self.rank, self.replicas = 0, 1  # stays so for an order that is not dealt out
        self.tail = Tail.PAD
        self.blocks = False
        self.fixed = False  # the same order in every epoch
        self.same_draws = False  # the same augmentation in every epoch, so that validations compare like with like
        self.pads_for_users = False  # code that iterates the loader by itself gets equal batches, as on stock
        self.eager = False  # draw each pass whole, since the loader may ask for indices from another thread
        self.continuous = False  # passes follow one another without regard to epochs
        self.prefetched = False  # by workers
        self.seed = 0
        self.generator_salt = ""
        self.fetch_seed = 0
        self.generator_states = [generators.encode(held) for held in generators_in(samplers_in(self.sampler))]
        self.epoch = 0
        self.history: dict[int, tuple[int, Draw | int]] = {}  # per epoch: passes, and how far the last was drawn
        self._draw: Draw | None = None  # the epoch's first, which has seen `set_epoch`
        self._armed: Lap | None = None
        self._unarmed = 0
        self._reshuffles: bool | None = None

    @property
    def sampler(self) -> Any:
        return self.source.sampler if self._stand_in is None else self._stand_in

    def stop_shuffling(self) -> None:
        if isinstance(self.sampler, RandomSampler):
            self._stand_in = SequentialSampler(self.sampler.data_source)
        self.fixed = True

    @property
    def is_computed(self) -> bool:
        return computed_order(self.sampler, 0) is not None

    @property
    def distributed_sampler(self) -> Any:
        return next((part for part in samplers_in(self.source.whole) if isinstance(part, DistributedSampler)), None)

    @property
    def layout(self) -> Layout:
        batcher = self.source.batcher
        if batcher is None:
            return Layout(self.rank, self.replicas, batching=False, divisible=self.source.slot == "batch_sampler")
        blocks = self.blocks or (batcher.drop_last and self.tail is not Tail.PAD)  # such users count on full batches
        return Layout(self.rank, self.replicas, batcher.batch_size, drop_last=batcher.drop_last, blocks=blocks)

    def entries(self) -> int | None:
        if order := computed_order(self.sampler, 0):
            return order.length
        return self._new_draw(self.sampler, self.epoch, 0).length()

    def steps(self, start: int = 0) -> int | None:
        entries = self.entries()
        return None if entries is None else count_steps(max(entries - start, 0), self.layout, self.tail)

    @property
    def has_opening(self) -> bool:
        """Whether a pass takes one step more than `steps` says."""
        entries = self.entries()
        return entries is not None and bool(opening_size(entries, self.layout, self.tail))

    @property
    def shows_opening(self) -> bool:
        """The loader's length counts it, since users divide their sums by that."""
        return self.pads_for_users and self.has_opening

    def _key(self, epoch: int, cycle: int) -> int:
        return mix(self.seed, "order", *((0, 0) if self.fixed else (epoch, cycle)))

    def _new_draw(self, sampler: Any, epoch: int, cycle: int) -> Draw:
        """The first pass follows the generators that the sampler holds. Later ones derive from those alone."""
        when = (0, 0) if self.fixed else (epoch, cycle)
        states = self.generator_states if when == (0, 0) and not self.generator_salt else None
        keys = [mix(str(state), self.generator_salt, *when) for state in (*self.generator_states, None)]
        return Draw(sampler, self._key(epoch, cycle), states, keys)

    def set_epoch(self, epoch: int, spared: Container[int] = ()) -> None:
        self.epoch, self._reshuffles = epoch, None
        self._unarmed = self._unarmed if self.continuous else 0
        self._draw = self._new_draw(self.sampler, epoch, 0)
        samplers = [each for each in samplers_in(self._decoy, self.source.whole) if id(each) not in spared]
        self._draw.set_epoch(samplers, 0 if self.fixed else epoch)

    def prefix(self) -> int:
        """A digest of how the order begins, taken from a copy of the sampler."""
        if isinstance(self.sampler, Iterator) and not hasattr(self.sampler, "__dict__"):
            self._stand_in, twin = tee(self.sampler)
        else:
            twin = trial_copy(self.sampler, self._dataset)
        draw = self._new_draw(twin, self.epoch, 0)
        draw.set_epoch(samplers_in(twin), self.epoch)
        count = _PREFIX_BATCHES if self.layout.divisible else _PREFIX_INDICES
        return fingerprint([draw.length(), *islice(draw.entries(count), count)])

    def lap(
        self,
        cycle: int,
        start: int = 0,
        number: int = 0,
        tail: Tail | None = None,
        head: int | None = None,
        moved: bool = False,
    ) -> Lap:
        """A pass that the caller follows. ``start`` counts entries, and ``number`` this rank's batches.

        The lap has the ``head`` that is given, if its order begins in that way. If it does not, a sampler that
        the user has ``moved`` is taken to begin at ``start``.
        """
        draw = None
        if not self.is_computed:
            draw = self._draw_for(cycle)
            self.history = {epoch: (laps, _asked(last)) for epoch, (laps, last) in self.history.items()}
            self.history[self.epoch] = cycle + 1, draw
        lap = self._lap(self.epoch, cycle, draw, start, number, tail or self.tail, head, moved)
        lap.followed = True
        return lap

    def _draw_for(self, cycle: int) -> Draw:
        draw, self._draw = self._draw, None
        if draw is None or cycle:
            draw = self._new_draw(self.sampler, self.epoch, cycle)
        if cycle and self._reshuffles_by_epoch():
            draw.set_epoch(samplers_in(self.source.whole), self.epoch + cycle * _CYCLE_EPOCHS)
        return draw

    def _lap(
        self,
        epoch: int,
        cycle: int,
        draw: Draw | None,
        start: int,
        number: int,
        tail: Tail,
        known: int | None = None,
        moved: bool = False,
    ) -> Lap:
        layout, key = self.layout, mix(self.fetch_seed, 0 if self.same_draws else epoch, cycle)
        if draw is None:
            order = computed_order(self.sampler, self._key(epoch, cycle))
            assert order is not None
            return Lap(deal(order, layout, tail, start), self.epoch, key, number, computed=True)
        # Where torch would not read ahead, a sampler may react to the last step, or prepare its dataset for the next.
        length = draw.length() if self.replicas == 1 and not (self.prefetched or self.eager) else None
        entries = draw.entries(layout.span)
        head, digest = _head(entries, _HEAD if length is None else min(_HEAD, layout.span), known)
        rest = list(entries) if self.eager and draw.length() is not None else entries
        passed = islice(itertools.cycle(head), start if moved and known not in (None, digest) else 0)
        lap = Lap(deal(chain(passed, head, rest), layout, tail, start, length), self.epoch, key, number)
        lap.head, lap.lazy = digest, length is not None
        return lap

    def _reshuffles_by_epoch(self) -> bool:
        """Whether a made-up epoch gives a cycled loader a new order and changes nothing else, as for a curriculum."""
        if self._reshuffles is None:
            listens = any(map(follows_epochs, samplers_in(self.source.whole))) and not self.fixed
            self._reshuffles = listens and (self.distributed_sampler is not None or self._only_reorders())
        return self._reshuffles

    def _only_reorders(self) -> bool:
        def contents(epoch: int) -> Counter[Any]:
            twin = trial_copy(self.sampler, self._dataset)
            draw = self._new_draw(twin, self.epoch, 0)
            draw.set_epoch(samplers_in(twin), epoch)
            entries = islice(draw.entries(_PREFIX_INDICES), _COMPARABLE)
            return Counter(map(str, chain.from_iterable(entries) if self.layout.divisible else entries))

        try:
            return contents(self.epoch) == contents(self.epoch + _CYCLE_EPOCHS)
        except (LookupError, ValueError, OverflowError, OSError):  # the sampler knows no such epoch
            return False

    def arm(self, lap: Lap | None) -> None:
        """The next reader of the loader's indices gets this lap."""
        self._armed = lap

    def tickets(self, arrays: bool = False) -> Iterator[Ticket]:
        """The armed lap, or one of its own for code that iterates the loader by itself."""
        lap, self._armed = self._armed, None  # a generator, because torch makes iterators that it never reads
        if lap is None:
            epoch, cycle = 0 if self.continuous else self.epoch, -self._unarmed
            self._unarmed += 1
            draw = None if self.is_computed else self._new_draw(self.sampler, epoch, cycle)
            opens = self.shows_opening
            lap = self._lap(epoch, cycle, draw, 0, 0, Tail.PAD if self.pads_for_users and not opens else self.tail)
            if opens:
                lap = Lap(cut_again(lap.remaining(), self.layout, fill), lap.epoch, lap.key, computed=self.is_computed)
        yield from lap.tickets(arrays)

    def past(self, before: int) -> list[list[int]]:
        """Runs of like epochs, as [first epoch, epochs, passes in each, entries asked for in its last pass]."""
        runs: list[list[int]] = []
        for epoch, (laps, last) in sorted(self.history.items()):
            if epoch >= before:
                break
            if runs and runs[-1][0] + runs[-1][1] == epoch and runs[-1][2:] == [laps, _asked(last)]:
                runs[-1][1] += 1
            else:
                runs.append([epoch, 1, laps, _asked(last)])
        return runs

    def relive(self, past: list[list[int]]) -> None:
        """Brings a sampler that changes as it runs, say by shuffling a list in place, to where it was."""
        changes = True
        for first, epochs, laps, asked in past:
            for epoch in range(first, first + epochs):
                self.set_epoch(epoch)
                self.history[epoch] = laps, asked
                if changes:
                    before = self._sampler_state()
                    self.skip_cycles(laps, asked)
                    changes = before != self._sampler_state()

    def skip_cycles(self, cycles: int, last_asked: int | None = None) -> None:
        if not self.is_computed:
            for cycle in range(cycles):
                for _ in self._draw_for(cycle).entries(_PREFIX_INDICES, last_asked if cycle == cycles - 1 else None):
                    pass

    def _sampler_state(self) -> object:
        held = [value for part in samplers_in(self.sampler) for value in getattr(part, "__dict__", {}).values()]
        if isinstance(self.sampler, Iterator) or any(isinstance(value, Iterator) for value in held):
            return object()  # cannot be looked into, so never the same
        return fingerprint([value for value in held if value is not self._dataset])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_draw": None, "_armed": None, "history": {}}


def _head(entries: Iterator[Any], size: int, known: int | None) -> tuple[list[Any], int]:
    """The first entries and their digest, or ``known`` if that is the digest of any few of them."""
    head = list(islice(entries, size))
    for count in range(1, _HEAD + 1) if known is not None else ():
        head += islice(entries, max(count - len(head), 0))
        if (digest := fingerprint(head[:count])) == known:
            return head, digest
    return head, fingerprint(head)


def _asked(last: Draw | int) -> int:
    return last if isinstance(last, int) else last.asked
