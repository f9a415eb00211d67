"""What a checkpoint holds of one loader, and whether its position still applies."""

from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_data.checkpoint import positions
from lightning_data.checkpoint.format import LoaderRecord, SeedsRecord
from lightning_data.loaders.choosing_seeds import fixed_seeds_of
from lightning_data.loaders.fixed_seeds import FixedSeeds
from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.position import RESUME_CURE, PassEnd, Position, StreamPosition
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.streams.loader import StreamLoader
from lightning_data.objects.parts import length_of
from lightning_data.order.keys import derive_seed
from lightning_data.order.mixed import Mix
from lightning_data.randomness import generators

_OWN_CODE_CURE = "If code of your own skips the data that was used, remove it: the Trainer does that by itself."
_SEED_CURE = "A random split repeats only after `seed_everything(...)`, or with a seeded `generator`."
_STREAM_CURE = (
    "A stream resumes on other ranks, workers or batches only if `shard` deals out its items and it is the loader's"
    " dataset, not part of a `mix`. Resume as the checkpoint was saved."
    " `Trainer(data=DataOptions(resume_from_next_epoch=True))` would end the epoch here and read the stream from its"
    " first item, so an endless one would repeat all that it has given."
)


def describe(loader: PreparedLoader) -> dict[str, Any]:
    """What a position inside an epoch refers to."""
    facts: dict[str, Any] = {"key": loader.name[loader.name.find("[") :] if "[" in loader.name else ""}
    if not isinstance(loader, IndexedLoader):
        facts.update(kind="stream", loader_class=type(loader.original).__name__, length=length_of(loader.loader))
        dealt = isinstance(loader, StreamLoader) and loader.items_consumed(Position()) is not None
        return {**facts, "stream_length": length_of(loader.source)} if dealt else facts
    sampler = loader.order.sampler
    facts.update(kind="indexable", subset_indices=loader.subsets, dataset_length=length_of(loader.dataset))
    facts.update(sampler=type(sampler).__name__, sampler_length=loader.order.entries())
    if type(sampler) is DistributedSampler:
        seed = int(sampler.seed)
        facts.update(sampler_length=length_of(sampler.dataset), shuffle=bool(sampler.shuffle), sampler_seed=seed)
    elif loader.order.is_computed:
        facts.update(replacement=getattr(sampler, "replacement", False))
    for part in loader.order.seeded:
        facts.update(part._settings())
    return facts


def shape(loader: PreparedLoader) -> dict[str, int | None]:
    """What may change if the position can be traced to a global order."""
    facts = {"number_of_ranks": loader.context.replicas, "batch_size": getattr(loader.loader, "batch_size", None)}
    if not isinstance(loader, IndexedLoader):
        facts["number_of_workers"] = getattr(loader.loader, "num_workers", None)
    elif loader.order.layout.batching:
        facts["batch_size"] = loader.order.layout.width
    return {name: int(value) if isinstance(value, Integral) else None for name, value in facts.items()}


def span(form: dict[str, int | None]) -> int:
    return (form["number_of_ranks"] or 1) * (form["batch_size"] or 1)


def record_of(loader: PreparedLoader, position: Position) -> LoaderRecord:
    calls = loader.context.epoch_calls
    user_epochs = [
        [number, int(given[0])]
        for number, call in enumerate(map(calls.of_user, loader.listeners.parts))
        if call is not None and len(given := [*call[0], *call[1].values()]) == 1 and isinstance(given[0], Integral)
    ]
    record = LoaderRecord(
        data=describe(loader),
        shape=shape(loader),
        is_global=isinstance(loader, IndexedLoader) and (loader.order.dealt or loader.context.replicas == 1),
        seeds=_seeds_record(loader),
        position=positions.encode(position, loader),
        items=loader.items_consumed(position) if isinstance(loader, StreamLoader) else None,
        integers=loader.integers,
        dataset_integers=loader.dataset_integers if isinstance(loader, IndexedLoader) else None,
        user_epochs=user_epochs,
    )
    if (mixed := loader.context.mixes.get(loader.context.salt)) is not None:
        values = {each.name: getattr(mixed, each.name) for each in fields(mixed)}
        record["mix"] = {name: list(each) if isinstance(each, tuple) else each for name, each in values.items()}
    return record


def _seeds_record(loader: PreparedLoader) -> SeedsRecord:
    seeds, fixed = loader.seeds, isinstance(loader.seeds, FixedSeeds)
    return SeedsRecord(
        version=1 if fixed else 2,
        seed=seeds.seed,
        shared=seeds.shared,
        stream_seed=seeds.stream_seed if isinstance(seeds, FixedSeeds) else None,
        states=list(seeds.states),
        members=list(map(_seeds_record, loader.members)) if isinstance(loader, StreamLoader) else [],
    )


def _with_seeds(loader: PreparedLoader, stored: SeedsRecord, own: bool) -> PreparedLoader:
    """If the record is not this rank's ``own``, a seed that differs by rank stays."""
    seeds, run = loader.seeds, loader.context.seeds
    if stored["version"] == 1 and not isinstance(seeds, FixedSeeds):
        seeds = fixed_seeds_of(loader)
    if own or run.own == run.shared:
        seeds = replace(seeds, seed=stored["seed"])
    seeds = replace(seeds, shared=seeds.shared if stored["shared"] is None else stored["shared"])
    if own and len(stored["states"]) == len(seeds.states):
        seeds = replace(seeds, states=stored["states"])
    if isinstance(seeds, FixedSeeds) and stored["stream_seed"] is not None:
        seeds = replace(seeds, stream_seed=stored["stream_seed"])
    if isinstance(loader, StreamLoader) and loader.members:
        derived = [  # as format version 1 has it
            SeedsRecord(
                version=1, seed=derive_seed(seeds.seed, at), shared=None, stream_seed=None, states=[], members=[]
            )
            for at in range(len(loader.members))
        ]
        pairs = zip(loader.members, stored["members"] or derived, strict=False)
        loader = replace(loader, members=[_with_seeds(member, record, own) for member, record in pairs])
    return loader.with_seeds(seeds)


@dataclass(frozen=True)
class StoredLoader:
    """A loader's record, as one rank of a resumed run reads it."""

    record: LoaderRecord
    epoch: int  # that the position is in
    borrowed: bool = False  # the rank's own is missing, and this is another's
    user_loads: bool = False  # code of the user's has seen the checkpoint

    @property
    def _own(self) -> bool:
        return not self.borrowed or self.record["is_global"]

    @property
    def inside_epoch(self) -> bool:
        return bool(self.record["position"]["batches"] or self.record["position"]["cycle"] or self.record["items"])

    def _changed_data(self, loader: PreparedLoader) -> dict[str, str]:
        changed = _changed(self.record["data"], describe(loader))
        changed.pop("stream_length" if self.record["shape"] == shape(loader) else "length", None)  # that is in batches
        return changed

    def _is_restored_by_user(self, loader: PreparedLoader) -> bool:
        """Whether the user's own code has restored the position."""
        alike = self._own and self.record["shape"] == shape(loader)
        return self.user_loads and alike and self.record["integers"] != loader.integers and not loader.keeps_own_state

    def hand_on_mix(self, loader: PreparedLoader, epoch: int) -> None:
        """Also to a loader that is new, with other weights from ``epoch`` on."""
        if isinstance(loader, IndexedLoader) and (stored := self.record.get("mix")):
            values: Any = {name: tuple(each) if isinstance(each, list) else each for name, each in stored.items()}
            loader.mix_from(Mix(**values), epoch)

    def seeded(self, loader: PreparedLoader) -> PreparedLoader:
        return _with_seeds(loader, self.record["seeds"], self._own)

    def _position(self, loader: PreparedLoader) -> Position:
        position = positions.decode(self.record["position"], loader, self.epoch)._replace(
            restored_by_user=self._is_restored_by_user(loader)
        )
        if self._own and self.record["shape"] == shape(loader):
            return position
        if isinstance(loader, StreamLoader):
            return self._on_another_shape(loader, position)
        return position if self._own else position._replace(head=None, previous=None)

    def _on_another_shape(self, loader: StreamLoader, position: Position) -> Position:
        """The counts of another rank hold, since ranks step together. Its state does only if all read the same."""
        then, now, end = span(self.record["shape"]), span(shape(loader)), position.previous
        dealt = self.record["items"] is not None and loader.items_consumed(position) is not None
        shared = dealt and not (self.record["shape"]["number_of_workers"] or loader.workers or loader.keeps_own_state)
        previous = end and PassEnd(end.state if shared else None, end.finished)
        stream = StreamPosition(position.stream.generators if dealt else {}, None, position.stream.skipped)
        past = position.past
        if self.record["shape"] != shape(loader):
            fits = shared and all(run.passes == 1 and run.asked * then % now == 0 for run in past)
            past = tuple(run._replace(asked=run.asked * then // now) for run in past) if fits else ()
        carried = end is not None and not end.finished and (end.state or end.bookmark)
        if (position.past and not past) or (carried and not (previous and previous.state)):
            loader.context.warn(
                "restart",
                f"The stream in {loader.name} went on from epoch to epoch, and its place cannot be carried to other"
                " ranks, workers or batches. It starts again from its first item, so samples repeat. Resume as the"
                " checkpoint was saved, or move the stream on yourself.",
                everywhere=self.record["shape"] == shape(loader),
            )
        stream = stream._replace(first_item=position.stream.first_item if dealt else None)
        return position._replace(head=None, previous=previous, stream=stream, past=past)

    def catch_up(self, loader: PreparedLoader) -> None:
        """A collective, before the epoch is set."""
        changed, position = set(self._changed_data(loader)), self._position(loader)
        if changed & {"kind", "loader_class", "sampler"} or (
            position.restored_by_user and isinstance(loader, IndexedLoader)
        ):
            return
        if self.inside_epoch or not changed & {"dataset_length", "stream_length", "length", "key"}:
            loader.catch_up(position)
            if isinstance(loader, StreamLoader) and not self.inside_epoch:  # as format version 1 has them
                generators.restore_all(loader.stream_generators(), position.stream.generators)
        for number, epoch in self.record["user_epochs"]:
            for part in loader.listeners.parts[number : number + 1]:
                part.set_epoch(epoch)

    def position(self, loader: PreparedLoader) -> Position:
        """After ``on_train_epoch_start``, which may change the data."""
        record, position = self.record, self._position(loader)
        data = self._changed_data(loader) if self._own else {}
        if not self.inside_epoch:  # anything may change
            if list(data) == ["subset_indices"]:
                loader.context.warn(
                    "subset",
                    f"{loader.name} holds other `Subset` indices than when the checkpoint was saved. Unless that is"
                    f" meant, the model is now validated on samples that it was trained on. {_SEED_CURE}",
                )
            return Position(self.epoch) if data.keys() - {"sampler_length"} else position.in_epoch(self.epoch)
        if position.restored_by_user:
            data = {name: change for name, change in data.items() if name not in ("sampler_length", "length")}
        elif isinstance(loader, IndexedLoader) and not (loader.order.is_computed or self.user_loads):
            if type(loader.order.sampler) is not DistributedSampler and data.pop("sampler_length", ""):
                position = position._replace(head=-1)  # so that it is reported as another order
        form = _changed(record["shape"], shape(loader))
        if form and (reshaped := self._reshaped(loader, position)) is not None:
            position, form = reshaped, {}
        if data or form:
            raise RuntimeError(self._refusal(loader, data, form))
        if self.user_loads and self._own and record["dataset_integers"] != getattr(loader, "dataset_integers", None):
            loader.context.warn(
                "offset",
                f"The dataset of {loader.name} holds other integers than it was built with before the checkpoint. If"
                f" one is an offset, samples are lost, since {position.batches} batches are skipped as well."
                f" {_OWN_CODE_CURE}",
            )
        return position

    def _reshaped(self, loader: PreparedLoader, position: Position) -> Position | None:
        before, now = self.record["shape"]["number_of_ranks"] or 1, loader.context.replicas
        if isinstance(loader, StreamLoader):
            items = self.record["items"]
            if items is None or loader.items_consumed(position) is None:
                return None
            batches = items // span(shape(loader))
            return position._replace(batches=batches, stream=position.stream._replace(skipped=(items, batches)))
        if not isinstance(loader, IndexedLoader) or position.entries is None:
            return None
        order = loader.order
        if before == now or (
            self.record["is_global"] and (order.dealt or now == 1) and order.distributed_sampler is None
        ):
            return position
        if type(order.sampler) is DistributedSampler and position.entries * before % now == 0:
            return position._replace(entries=position.entries * before // now, head=None)  # its ranks take turns too
        return None

    def _refusal(self, loader: PreparedLoader, data: dict[str, str], form: dict[str, str]) -> str:
        cure = _STREAM_CURE if form and isinstance(loader, StreamLoader) else RESUME_CURE
        if "subset_indices" in data:
            cure = f"{_SEED_CURE} {cure}"
        if self.user_loads and any("length" in name for name in data):
            cure = f"{_OWN_CODE_CURE} Otherwise: {cure}"
        return f"Cannot resume {loader.name} inside its epoch: {'; '.join([*data.values(), *form.values()])}. {cure}"


def _changed(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Only in what was stored, so that a later release can describe more."""
    names = [name for name in then if name in now and then[name] != now[name]]
    return {name: f"its {name.replace('_', ' ')} was {then[name]} and is now {now[name]}" for name in names}
