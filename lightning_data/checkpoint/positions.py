"""Turns a position into the plain data of a checkpoint, and back."""

import io
import pickle
from typing import Any

import torch

from lightning_data.checkpoint.format import PositionRecord
from lightning_data.checkpoint.plain_data import load_plain
from lightning_data.loaders.position import Bookmark, EarlierWeights, PassEnd, PastEpochs, Position, StreamPosition
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.streams import reweighting
from lightning_data.objects.parts import datasets_in, direct_generators
from lightning_data.objects.text import from_text, to_text
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import RngState
from lightning_data.workers.config import StreamState, WorkerState
from lightning_data.workers.stream_states import SavedState


class _NotPlainError(Exception):
    """A dataset's state holds objects that a checkpoint could not be loaded with under ``weights_only=True``."""


def encode(position: Position, loader: PreparedLoader) -> PositionRecord:
    stream, end = position.stream, position.previous
    previous: dict[str, Any] | None = None
    if end is not None:
        previous = {"finished": end.finished, "head": end.head, "drifts": end.changed_itself}
        try:
            previous.update(state=_encode_state(end.state, loader), bookmark=_encode_bookmark(end.bookmark, loader))
        except _NotPlainError:
            previous.update(drifts=not end.finished, state=None, bookmark=None)
    try:
        bookmark = _encode_bookmark(stream.bookmark, loader)
    except _NotPlainError:
        bookmark = None
    record = PositionRecord(
        cycle=position.cycle,
        batches=position.batches,
        entries=position.entries,
        head=position.head,
        past=[list(run) for run in position.past],
        previous=previous,
        stream={
            "generators": dict(stream.generators),
            "bookmark": bookmark,
            "skipped": list(stream.skipped),
            "first_item": stream.first_item,
        },
    )
    if shares := loader.mix_shares():
        record["weights"] = {
            "shares": _nested(list, shares),
            "turns": _nested(list, stream.turns),
            "earlier": _nested(list, position.weights),
        }
    return record


def _nested(kind: type, value: Any) -> Any:
    """Returns nested lists and tuples as the one kind."""
    return kind(_nested(kind, each) for each in value) if isinstance(value, list | tuple) else value


def _encode_bookmark(bookmark: Bookmark | None, loader: PreparedLoader) -> dict[str, Any] | None:
    if bookmark is None:
        return None
    workers = [[_encode_state(worker.saved, loader), worker.behind] for worker in bookmark.state.workers]
    return {
        "batches": bookmark.batches,
        "workers": workers,
        "turn": bookmark.state.turn,
        "digests": [*bookmark.digests],
        "further": [bookmark.further, bookmark.further_digest, bookmark.complete],
    }


def _encode_state(data: bytes | None, loader: PreparedLoader) -> dict[str, Any] | None:
    """Encodes a loader's state as it is, as Lightning does, and a dataset's only if it is plain data."""
    if data is None:
        return None
    saved = SavedState.loads(data)
    rest = {"random": saved.random and saved.random.encode(), "generators": saved.generators, "ended": saved.ended}
    if loader.keeps_own_state:
        return {"own_state": saved.state, **rest}
    try:
        torch.save(saved.state, file := io.BytesIO())
        load_plain(file.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise _NotPlainError from error
    return {"state": to_text(file.getvalue()), **rest}


def decode(record: PositionRecord, loader: PreparedLoader, epoch: int) -> Position:
    stream, end, previous = record["stream"], record["previous"], None
    if end is not None:
        bookmark = _decode_bookmark(end["bookmark"])
        previous = PassEnd(_decode_state(end["state"]), end["finished"], end["head"], bookmark, end["drifts"])
    held = _by_path(stream["generators"], loader) if isinstance(stream["generators"], list) else stream["generators"]
    position = Position(
        epoch,
        record["cycle"],
        record["batches"],
        record["entries"],
        record["head"],
        past=tuple(PastEpochs(*run) for run in record["past"]),
        previous=previous,
        stream=StreamPosition(
            held or {}, _decode_bookmark(stream["bookmark"]), tuple(stream["skipped"]), stream["first_item"]
        ),
    )
    if (weights := record.get("weights")) is None:
        return position
    earlier = tuple(EarlierWeights(*each) for each in _nested(tuple, weights["earlier"]))
    position = position._replace(
        weights=earlier, stream=position.stream._replace(turns=_nested(tuple, weights["turns"]))
    )
    return reweighting.after_resume(position, _nested(tuple, weights["shares"]), loader.mix_shares())


def _decode_bookmark(stored: dict[str, Any] | None) -> Bookmark | None:
    if stored is None:
        return None
    workers = tuple(WorkerState(_decode_state(saved), behind) for saved, behind in stored["workers"])
    state = StreamState(workers, stored["turn"])
    return Bookmark(stored["batches"], state, tuple(stored["digests"]), *stored.get("further", ()))


def _decode_state(stored: dict[str, Any] | None) -> bytes | None:
    if stored is None:
        return None
    state = stored["own_state"] if "own_state" in stored else load_plain(from_text(stored["state"]))
    random = stored["random"] and RngState.decode(stored["random"])
    return SavedState(state, random, stored["generators"], stored["ended"]).dumps()


def _by_path(states: list[Any], loader: PreparedLoader) -> dict[str, Any]:
    """Returns generators' states by path. Format version 1 lists those that are attributes of a stream's parts."""
    held = direct_generators(datasets_in(loader.dataset, loader.loader if loader.copy is None else None))
    by_id = dict(zip(map(id, held), states, strict=True)) if len(held) == len(states) else {}
    found = loader.stream_generators().items()
    return {generators.key_of(path, each): by_id[id(each)] for path, each in found if id(each) in by_id}
