"""What a checkpoint holds of one loader, and whether its position still applies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from lightning_data.checkpoint import positions
from lightning_data.checkpoint.format import LoaderRecord, SeedsRecord
from lightning_data.loaders.context import Context
from lightning_data.loaders.fixed_seeds import FixedSeeds
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader, SavedShape
from lightning_data.loaders.samplers.mix_progress import MixProgress
from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators

_OWN_CODE_CURE = "If code of your own skips the data that was used, remove it: the Trainer does that by itself."


def _seed_cure(loader: PreparedLoader) -> str:
    return f"A random split repeats only after {loader.context.caller.seeds}, or with a seeded `generator`."


def describe(loader: PreparedLoader) -> dict[str, Any]:
    """Returns what a position inside an epoch refers to: the loader's data, and its key among combined loaders."""
    return {"key": loader.name[loader.name.find("[") :] if "[" in loader.name else "", **loader.describe()}


def record_of(loader: PreparedLoader, position: Position) -> LoaderRecord:
    calls = loader.context.epoch_calls
    user_epochs = [
        [number, int(given[0])]
        for number, call in enumerate(map(calls.of_user, loader.listeners.parts))
        if call is not None and len(given := [*call[0], *call[1].values()]) == 1 and isinstance(given[0], Integral)
    ]
    record = LoaderRecord(
        data=describe(loader),
        shape=loader.shape(),
        is_global=loader.is_global,
        seeds=_seeds_record(loader),
        position=positions.encode(position, loader),
        items=loader.items_consumed(position),
        integers=loader.integers,
        dataset_integers=loader.dataset_integers,
        user_epochs=user_epochs,
    )
    if (progress := loader.context.mix_progress) is not None:
        record["mix"] = progress.record((position.epoch, position.cycle), position.entries)
    if (readers := loader.readers_record(position)) is not None:
        record["readers"] = readers
    return record


def stored_mix(record: LoaderRecord) -> dict[str, Any] | None:
    """Returns how far a `MixSampler` had come, if any. Format 2 has no record of one inside a sampler of the user's."""
    return record.get("mix", {} if "mix_weights" in record["data"] else None)


def _seeds_record(loader: PreparedLoader) -> SeedsRecord:
    seeds, fixed = loader.seeds, isinstance(loader.seeds, FixedSeeds)
    return SeedsRecord(
        version=1 if fixed else 2,
        seed=seeds.seed,
        shared=seeds.shared,
        stream_seed=seeds.stream_seed if isinstance(seeds, FixedSeeds) else None,
        states=list(seeds.states),
        members=list(map(_seeds_record, loader.members)),
        spare=list(seeds.spare),
    )


def _with_seeds(loader: PreparedLoader, stored: SeedsRecord, own: bool) -> PreparedLoader:
    """Returns the loader with the stored seeds. One that differs by rank is taken only from its ``own`` record."""
    seeds, run = loader.seeds, loader.context.seeds
    if stored["version"] == 1 and not isinstance(seeds, FixedSeeds):
        seeds = loader.as_in_version_1()
    if own or run.own == run.shared:
        seeds = replace(seeds, seed=stored["seed"])
    seeds = replace(seeds, shared=seeds.shared if stored["shared"] is None else stored["shared"])
    seeds = replace(seeds, spare=tuple(stored.get("spare", seeds.spare)))
    if own and len(stored["states"]) == len(seeds.states):
        seeds = replace(seeds, states=stored["states"])
    if isinstance(seeds, FixedSeeds) and stored["stream_seed"] is not None:
        seeds = replace(seeds, stream_seed=stored["stream_seed"])
    if loader.members:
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
    of_all_ranks: Sequence[LoaderRecord] = ()  # that the checkpoint has
    reloaded: bool = False  # a reload was due, so this is not the loader that was saved

    @property
    def _own(self) -> bool:
        return not self.borrowed or self.record["is_global"]

    @property
    def _saved_shape(self) -> SavedShape:
        return SavedShape(self.record["shape"], self.record["is_global"], self.record["items"], self._own)

    @property
    def inside_epoch(self) -> bool:
        return bool(self.record["position"]["batches"] or self.record["position"]["cycle"] or self.record["items"])

    def differences(self, loader: PreparedLoader) -> dict[str, str]:
        """Puts into words each way in which the loader's data or shape is not the stored one."""
        return _changed(self.record["data"], describe(loader)) | _changed(self.record["shape"], loader.shape())

    def _changed_data(self, loader: PreparedLoader) -> dict[str, str]:
        changed = _changed(self.record["data"], describe(loader))
        changed.pop("stream_length" if self.record["shape"] == loader.shape() else "length", None)  # that is in batches
        if self.record["position"]["entries"] is not None:
            return {name: change for name, change in changed.items() if name not in loader.may_change}
        if self.inside_epoch and self.record.get("mix", {}).get("start"):
            changed["mix"] = "it must be read again from the epoch's start, but its mix has changed since then"
        return changed

    def _is_restored_by_user(self, loader: PreparedLoader) -> bool:
        """Whether the user's own code has restored the position."""
        alike = self._own and self.record["shape"] == loader.shape()
        return self.user_loads and alike and self.record["integers"] != loader.integers and not loader.keeps_own_state

    def restore_mix(self, context: Context) -> None:
        stored = stored_mix(self.record)
        if context.stage == "train" and (stored is not None or context.mix_progress is not None):
            context.sampler_progress.setdefault(context.salt, MixProgress()).load(stored)

    def with_stored_seeds(self, loader: PreparedLoader) -> PreparedLoader:
        return _with_seeds(loader, self.record["seeds"], self._own)

    def _position(self, loader: PreparedLoader) -> Position:
        position = positions.decode(self.record["position"], loader, self.epoch)._replace(
            restored_by_user=self._is_restored_by_user(loader)
        )
        if self._own and self.record["shape"] == loader.shape():
            return position
        return loader.adapted(position, self._saved_shape)

    def catch_up(self, loader: PreparedLoader) -> None:
        """Brings the user's objects to where the checkpoint's epoch began. A collective, before the epoch is set."""
        changed, position = set(self._changed_data(loader)), self._position(loader)
        if changed & {"kind", "loader_class", "sampler"}:
            return
        if self.inside_epoch or not changed & {"dataset_length", "stream_length", "length", "key"}:
            loader.catch_up(position)
            if not self.inside_epoch:  # as format version 1 has them
                generators.restore_all(loader.stream_generators(), position.stream.generators)
        for number, epoch in self.record["user_epochs"]:
            for part in loader.listeners.parts[number : number + 1]:
                part.set_epoch(epoch)

    def position(self, loader: PreparedLoader) -> Position:
        """Returns where the loader goes on, or refuses. It is asked after the hooks that may change the data."""
        record, position = self.record, self._position(loader)
        if readers := [each["readers"] for each in self.of_all_ranks if "readers" in each]:
            position = loader.with_stored_readers(position, readers, self.reloaded)
        data = self._changed_data(loader) if self._own else {}
        if not self.inside_epoch:  # anything may change
            if list(data) == ["subset_indices"]:
                loader.context.warn(
                    "subset",
                    f"{loader.name} holds other `Subset` indices than when the checkpoint was saved. Unless that is"
                    f" meant, the model is now validated on samples that it was trained on. {_seed_cure(loader)}",
                )
            return Position(self.epoch) if data.keys() - {"sampler_length"} else position.in_epoch(self.epoch)
        if position.restored_by_user:
            data = {name: change for name, change in data.items() if name not in ("sampler_length", "length")}
        elif loader.length_may_vary and not self.user_loads and data.pop("sampler_length", ""):
            position = position._replace(head=-1)  # so that it is reported as another order
        form = _changed(record["shape"], loader.shape())
        if form and (rescaled := loader.rescaled(position, self._saved_shape)) is not None:
            position, form = rescaled, {}
        if data or form:
            raise RuntimeError(self._refusal(loader, data, form))
        if self.user_loads and self._own and record["dataset_integers"] != loader.dataset_integers:
            loader.context.warn(
                "offset",
                f"The dataset of {loader.name} holds other integers than it was built with before the checkpoint. If"
                f" one is an offset, samples are lost, since {position.batches} batches are skipped as well."
                f" {_OWN_CODE_CURE}",
            )
        return position

    def _refusal(self, loader: PreparedLoader, data: dict[str, str], form: dict[str, str]) -> str:
        cure = loader.rescaling_cure if form else loader.context.resume_cure
        if "subset_indices" in data:
            cure = f"{_seed_cure(loader)} {cure}"
        if self.user_loads and any("length" in name for name in data):
            cure = f"{_OWN_CODE_CURE} Otherwise: {cure}"
        return f"Cannot resume {loader.name} inside its epoch: {'; '.join([*data.values(), *form.values()])}. {cure}"


def _changed(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Puts each difference into words. Facts that were not stored are passed over, so a later release may add some."""
    names = [name for name in then if name in now and then[name] != now[name]]
    return {name: f"its {name.replace('_', ' ')} was {then[name]} and is now {now[name]}" for name in names}
