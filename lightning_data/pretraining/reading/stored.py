"""Turns a rank's reader states into the plain data of a checkpoint, and fits all ranks' to a resumed run."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_data.loaders.context import Context
from lightning_data.objects.text import from_text, to_text
from lightning_data.pretraining.reading.stages import FilesStage, Readers, Stage, file_stages
from lightning_data.pretraining.reading.states import SEEDS, redealt
from lightning_data.workers.config import ReaderState, ReaderStates

Record = Mapping[str, Any]


def encode(states: ReaderStates, root: Stage, context: Context) -> dict[str, Any]:
    workers = [
        {key: {name: to_text(data) for name, data in own.items()} for key, own in state.items()}
        for state in states.workers
    ]
    sources = {stage.key: _facts(stage) for stage in file_stages(root) if stage.key in states.workers[0]}
    return {
        "rank": context.rank,
        "ranks": context.replicas,
        "turn": states.turn,
        "workers": workers,
        "sources": sources,
    }


def _facts(stage: FilesStage) -> dict[str, Any]:
    source = stage.source
    return {
        "files": len(source.files),
        "digests": list(source.files.digests),
        "shuffle": source.shuffle,
        "repeat": source.repeat,
    }


def of_unchanged_stages(record: Record, root: Stage) -> Record:
    """Returns a record from between two epochs without the stages that a reload has removed or given other files."""
    sources = record["sources"]
    changed = {stage.key for stage in file_stages(root) if sources.get(stage.key) not in (None, _facts(stage))}
    endless = [stage for stage in root.all_stages() if stage.is_endless]
    kept = {stage.key for stage in endless if not any(each.key in changed for each in stage.all_stages())}
    workers = [{key: own for key, own in state.items() if key in kept} for state in record["workers"]]
    return {**record, "workers": workers, "sources": {key: own for key, own in sources.items() if key in kept}}


def decode(records: Sequence[Record], root: Stage, context: Context, readers: Readers) -> ReaderStates | None:
    """Returns this rank's states, given the records that the checkpoint has. Ranks that share a model have the same."""
    by_rank, first = {record["rank"]: record for record in records}, records[0]
    if (change := _change(first, root)) is not None:
        if context.options.resume_from_next_epoch:
            return None
        raise RuntimeError(
            f"Cannot resume {context.name} where the checkpoint left its files: {change} To read all files from their"
            f" start, pass {context.caller.passing('resume_from_next_epoch=True')}."
        )
    is_alike = first["ranks"] == context.replicas and len(first["workers"]) == len(readers.own)
    needed = [context.rank] if is_alike else range(first["ranks"])
    if absent := [rank for rank in needed if rank not in by_rank]:
        if context.options.resume_from_next_epoch:
            return None
        raise RuntimeError(
            f"Cannot resume {context.name}, since the checkpoint does not say where rank {absent[0]} was in its files."
            " Resume from one that all ranks saved together, and not after an error. In a loop of your own, load what"
            " `state_dict()` returned on rank 0. To read all files from their start, pass"
            f" {context.caller.passing('resume_from_next_epoch=True')}."
        )
    states = [_decoded(worker) for rank in needed for worker in by_rank[rank]["workers"]]
    return ReaderStates(tuple(states), by_rank[context.rank]["turn"]) if is_alike else redealt(states, root, readers)


def _decoded(stored: Record) -> ReaderState:
    return {key: {name: from_text(text) for name, text in own.items()} for key, own in stored.items()}


def _change(record: Record, root: Stage) -> str | None:
    """Says what has changed that the stored states depend on, and how to mend it. A new source of a mix is welcome."""
    keys = [stage.key for stage in root.all_stages()]
    if gone := [key for key in record["workers"][0] if key not in (*keys, SEEDS)]:
        return (
            f"it had `{gone[0]}`, which is missing now. Keep each `pack` and `mix` and the names of the sources, and"
            " give a source that you no longer want the weight 0."
        )
    for stage in file_stages(root):
        then, now = record["sources"].get(stage.key), _facts(stage)
        if then is None:
            continue
        if (where := stage.source.files.difference(then["files"], then["digests"])) is not None:
            return (
                f"`{stage.key}` had {then['files']} files and now has another list of {now['files']}, which differs"
                f" {where}. Give it the same list, and add new files as another source of a `mix`. If the files have"
                " moved, keep their names and let `read` find them."
            )
        for name in ("shuffle", "repeat"):
            if then[name] != now[name]:
                return f"`{stage.key}` had `{name}={then[name]}`. Keep that setting."
    return None
