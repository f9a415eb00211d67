"""Reads format version 1 as version 2. Such a run keeps version 1's way to derive seeds."""

from typing import Any, cast

import torch

from lightning_data.checkpoint.format import FabricRecord, LoaderRecord, RankRecord, RunRecord
from lightning_data.objects.text import encode_tensor

_STAGES = ("train", "val")


def run_record(old: dict[str, Any], after_validation: bool) -> RunRecord:
    """Converts a Trainer's record. One saved ``after_validation`` also holds validation metrics, which are dropped."""
    new = {name: value for name, value in old.items() if name != "seed"}
    new.update(accumulation=None, before_build={}, seeds=_by_stage(old["seed"]), seeds_version=1)
    new["ranks"] = [rank and _rank_record(rank, old["epoch"], after_validation) for rank in old["ranks"]]
    return cast(RunRecord, new)


def fabric_record(old: dict[str, Any]) -> FabricRecord:
    loaders = [each and _loader_record(each, old["epoch"]) for each in old["loaders"]]
    return FabricRecord(
        epoch=old["epoch"], batch=old["batch"], finished=False, loaders=loaders, generators=[], epoch_generators=[]
    )


def _by_stage(seed: int | None) -> dict[str, int]:
    return {} if seed is None else dict.fromkeys(_STAGES, seed)


def _rank_record(old: dict[str, Any], epoch: int, after_validation: bool) -> RankRecord:
    logged = [each["metric_attribute"] for each in old["sums"] if each["metric_attribute"]]
    trained = {
        name: _metric(state)
        for name, state in old["metric_states"].items()
        if not after_validation or any(f"{name}.".startswith(f"{each}.") for each in logged)
    }
    return RankRecord(
        seeds=_by_stage(old["seed"]),
        random=old["random"],
        epoch_random=old["epoch_random"],
        build_random=old["build_random"],
        generators={},
        epoch_generators={},
        metrics=old["metrics"],
        sums=[{**each, "dtype": "float32", "rank_zero_only": False, "grouped": False} for each in old["sums"]],
        metric_states=trained,
        outputs=[],
        loaders=[_loader_record(each, epoch) for each in old["loaders"]],
    )


def _metric(old: dict[str, Any]) -> dict[str, Any]:
    states = {key: torch.tensor(values, dtype=getattr(torch, kind)) for key, (kind, values) in old["states"].items()}
    return {"counts": old["counts"], "states": {key: encode_tensor(state) for key, state in states.items()}}


def _loader_record(old: dict[str, Any], epoch: int) -> LoaderRecord:
    own, indexable = old["own"], old["data"]["kind"] == "indexable"
    position = {name: old[name] for name in ("cycle", "batches", "entries", "head", "past")}
    stream = {"generators": None if indexable else old["generators"], "bookmark": None, "skipped": [0, 0]}
    previous = {"state": None, "finished": False, "head": None, "bookmark": None, "drifts": old["drifts"]}
    if old["before"]:
        position["past"] = old["past"] or [[max(epoch - 1, 0), 1, 0, old["before"]]]
    if own:
        saved = {"own_state": old["own_state"], "random": own["random"], "generators": {}, "ended": False}
        if own["at"] and not own["finished"]:
            stream["bookmark"] = {"batches": own["at"], "workers": [[saved, 0]], "turn": 0, "digests": []}
        else:
            previous.update(state=saved, finished=own["finished"])
        if own["at"] and own["finished"]:  # the state is that after the pass
            position.update(cycle=old["cycle"] + 1, batches=0, head=None)
    shared, stream_seed = old["shard_seeds"]
    states = (old["generators"] or []) if indexable else []
    return LoaderRecord(
        data=old["data"],
        shape=old["shape"],
        is_global=old["global"],
        seeds={
            "version": 1,
            "seed": old["seed"],
            "shared": shared,
            "stream_seed": stream_seed,
            "states": states,
            "members": [],
        },
        position=cast(Any, {**position, "previous": previous, "stream": {**stream, "first_item": None}}),
        items=None,
        integers=old["counters"],
        dataset_integers=old["dataset_counters"],
        user_epochs=[],
    )
