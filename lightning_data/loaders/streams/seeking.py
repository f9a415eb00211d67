"""Three ways to a position in a stream: load a state and check it, read and skip, or trust the user's own code."""

from contextlib import closing, suppress
from functools import partial
from itertools import count
from typing import Any

from lightning_data.loaders.batch import Batch
from lightning_data.loaders.position import Bookmark, PassEnd, Position
from lightning_data.loaders.reading import ended_early, progress_bar
from lightning_data.loaders.streams.description import StreamDescription
from lightning_data.loaders.streams.reader import StreamReader, has_begun
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import Mixture
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.workers.config import StreamState, WorkerState
from lightning_data.workers.stream_states import SavedState

Reached = tuple[StreamReader, Batch | None]  # a reader, and the batch that it has just read


def reach(loader: StreamDescription, target: Position, ranks: Ranks) -> Reached:
    """A collective. The batch is the first after ``target``."""
    reader, batch = _nearest(loader, target)
    if loader.check.first_batch(ranks, [batch.data] if batch else []):
        reader.close()
        reader, batch = _nearest(loader, target)
    if batch is not None and batch.position.batches <= target.batches:
        with progress_bar(loader.context, target.batches) as bar:
            while batch is not None and batch.position.batches <= target.batches:
                bar.update(batch.position.batches - bar.n)
                batch = reader.read()
    if reader.position.batches < target.batches:
        raise ended_early(loader.context, target.batches, reader.position.batches)
    return reader, batch


def _nearest(loader: StreamDescription, target: Position) -> Reached:
    """Starts the loader as near to the position as it can be shown to be right."""
    bookmark, previous = target.stream.bookmark, target.previous
    if bookmark is not None:
        untouched = _state_now(loader) if bookmark.digests else None
        unload = partial(_unload, loader, untouched) if _sticks(loader, target, bookmark) else None
        if (reached := _from_bookmark(loader, target, bookmark)) is not None:
            reached[0].after_pass = unload
            return reached
        loader.stop_workers()
        _load_between_passes(loader, untouched)
    reader, batch = _from_start(loader, target)
    if bookmark and previous and _has_state(previous) and not (batch and _begins_alike(batch.position, target)):
        reader.close()
        loader.stop_workers()
        _end_as_before(loader, target, previous, untouched)
        reader, batch = _from_start(loader, target)
    if batch is None or not has_begun(target) or _begins_alike(batch.position, target):
        return reader, batch
    if target.restored_by_user:
        reader.position = batch.position._replace(batches=target.batches + 1, head=target.head)
        return reader, batch._replace(position=reader.position)
    way = f"skips {target.batches} batches"
    if bookmark is not None:
        reader.close()
        loader.stop_workers()
        if (reached := _from_bookmark(loader, target, bookmark, checked=False)) is not None:
            way = "goes on from its `state_dict`"
        else:
            loader.stop_workers()
            _load_between_passes(loader, untouched)
        reader, batch = reached or _from_start(loader, target)
        reader.after_pass = unload
    loader.context.warn(
        "changed",
        f"On rank {loader.context.ranks.rank}, {loader.name} does not begin with the batch that it began with before"
        f" the checkpoint. It {way}, which may repeat or miss samples. Seed its shuffling and augmentation, or give it"
        " a `state_dict` that holds its whole position.",
        everywhere=True,
    )
    return reader, batch


def _begins_alike(now: Position, then: Position) -> bool:
    if then.head is None:  # on another shape
        return then.stream.first_item in (None, now.stream.first_item)
    return now.head == then.head


def _from_bookmark(
    loader: StreamDescription, target: Position, bookmark: Bookmark, checked: bool = True
) -> Reached | None:
    """None if the state fails in any worker or, if ``checked``, does not give the batches that followed it."""
    generators.restore_all(loader.stream_generators(), target.stream.generators)
    reader = StreamReader(loader, target, bookmark)
    try:
        batches = [reader.read() for _ in bookmark.digests or [None]]
    except Exception:
        if loader.keeps_own_state and not bookmark.digests:
            raise
        batches = []  # a state that fails gives no batch; an error of the stream's own comes again without it
    digests = tuple(fingerprint(batch.data, sampled=True) for batch in batches if batch is not None)
    if batches and (not checked or bookmark.digests in ((), digests)):
        return reader, batches[-1]
    reader.close()
    return None


def _from_start(loader: StreamDescription, target: Position) -> Reached:
    if has_begun(target):
        generators.restore_all(loader.stream_generators(), target.stream.generators)
    reader = StreamReader(loader, target)
    batch = reader.read()
    if batch is None and reader.finished and loader.state_holder is not None:  # it first had to end its last pass
        reader = StreamReader(loader, target)
        batch = reader.read()
    return reader, batch


def catch_up(loader: StreamDescription, position: Position) -> None:
    previous = position.previous
    if previous is not None and _has_state(previous):
        if position.stream.bookmark is None:  # or that says it all
            _end_as_before(loader, position, previous, _state_now(loader))
    elif loader.continuous or position.past:
        _read_past(loader, position)
    elif previous is not None and previous.drifts and not (position.restored_by_user or position.batches):
        loader.context.warn(
            "drifts",
            f"The stream in {loader.name} changes its own attributes as it is read, which checkpoints do not hold. If"
            " its order depends on them, it differs from that of an unbroken run. Derive it from `set_epoch` or from"
            " the global generators and shuffle a copy rather than in place, or give it a `state_dict` of plain data.",
        )


def last_bookmark(reader: StreamReader) -> Bookmark | None:
    """States that the pass has not moved, such as a count of epochs, are loaded without playing its end again."""
    bookmark, first = reader.position.stream.bookmark, reader.first_state
    if bookmark is None or first is None or _fingerprints(first) != _fingerprints(reader.state):
        return bookmark
    workers = (WorkerState(worker.saved and _as_ended(worker.saved)) for worker in reader.state.workers)
    return bookmark._replace(state=StreamState(tuple(workers)))


def _as_ended(data: bytes) -> bytes:
    saved = SavedState.loads(data)
    return saved._replace(state=_counting_anew(saved.state), ended=True).dumps()


def _counting_anew(state: Any) -> Any:
    if _is_of_mix(state):
        return {"mixed": list(map(_counting_anew, state["mixed"])), "taken": [0] * len(state["taken"])}
    return {**state, "random": None} if _is_of_shard(state) else state


def _has_state(end: PassEnd) -> bool:
    return bool(end.state or end.bookmark)


def _end_as_before(loader: StreamDescription, position: Position, end: PassEnd, untouched: bytes | None) -> None:
    """Some streams go on where their last pass was cut short and others start over, so that end is played again."""
    holder = loader.state_holder
    if end.bookmark is not None and loader.keeps_stream_states:
        start = Position(position.epoch, seeds=loader.seeds.read())
        if _sticks(loader, start, end.bookmark):
            return _unload(loader, untouched)
        if holder is None or not end.finished:
            try:
                _states_after(loader, start, end.bookmark, len(end.bookmark.digests) + end.finished * loader.workers)
            except Exception as error:
                loader.stop_workers()
                if holder is None and not end.finished:
                    _warn_not_loaded(loader, error)
            if holder is None or _fingerprint_of(_state_now(loader)) == _fingerprint_of(end.state):
                return
    _load_between_passes(loader, end.state)
    if end.state is not None and not end.finished and loader.keeps_own_state:
        iter(loader.loader)  # takes up the pass that was cut short, so that the next call does what it did then


def _sticks(loader: StreamDescription, position: Position, bookmark: Bookmark) -> bool:
    """Whether a dataset that outlives the pass begins every pass at a loaded state, and not only the next one."""
    if not (loader.keeps_stream_states and loader.outlives_passes and bookmark.digests):
        return False
    with suppress(Exception):  # a state that fails is found out when it is checked
        starts = (bookmark, None, None) if loader.workers else (bookmark, None)  # workers' turns shift after a load
        *_, first, second = (_states_after(loader, position, each, len(bookmark.digests)) for each in starts)
        return first == second != _fingerprints(bookmark.state)
    return False


def _unload(loader: StreamDescription, untouched: bytes | None) -> None:
    loader.stop_workers()
    _load_between_passes(loader, untouched)
    if untouched is None and not loader.workers:
        loader.context.warn(
            "changed",
            f"The stream in {loader.name} begins every epoch at the state that the checkpoint gave it, so samples are"
            " missed. Let `__iter__` use a loaded state only once, or let `state_dict` work before the first item.",
        )


def _states_after(loader: StreamDescription, position: Position, bookmark: Bookmark | None, batches: int) -> list[int]:
    with closing(StreamReader(loader, position, bookmark)) as reader:
        reader.compares_workers = False
        for _ in range(batches):
            reader.read()
        return _fingerprints(reader.state)


def _state_now(loader: StreamDescription) -> bytes | None:
    with suppress(Exception):  # some streams have no state before they are read
        return None if loader.state_holder is None else SavedState(loader.state_holder.state_dict()).dumps()
    return None


def _load_between_passes(loader: StreamDescription, state: bytes | None) -> None:
    if state is None or loader.state_holder is None:
        return
    try:
        loader.load_state(loader.state_holder, PassEnd(state))
    except Exception as error:
        if loader.keeps_own_state:  # which Lightning loads too, as it does not a dataset's
            raise
        if _fingerprint_of(state) != _fingerprint_of(_state_now(loader)):
            _warn_not_loaded(loader, error)
    for splitter in loader.splitters:
        splitter.loaded = None  # the next pass has its own count and seed
    for part in loader.parts():
        if isinstance(part, Mixture):
            part.loaded = None


def _warn_not_loaded(loader: StreamDescription, error: Exception) -> None:
    loader.context.warn(
        "changed",
        f"The stream in {loader.name} does not take its own state back ({error!r}), so it may repeat or miss samples."
        " Let `load_state_dict` accept what `state_dict` returns.",
    )


def _fingerprints(state: StreamState) -> list[int]:
    return [_fingerprint_of(worker.saved) for worker in state.workers]


def _fingerprint_of(saved: bytes | None) -> int:
    return fingerprint(_of_sources(saved and SavedState.loads(saved).state))


def _of_sources(state: Any) -> Any:
    """Without what `shard` and `mix` add to streams' states."""
    if _is_of_mix(state):
        return list(map(_of_sources, state["mixed"]))
    return state["source"] if _is_of_shard(state) else state


def _is_of_mix(state: object) -> bool:
    return isinstance(state, dict) and set(state) == {"mixed", "taken"}


def _is_of_shard(state: object) -> bool:
    return isinstance(state, dict) and {"source", "by_rank"} <= set(state)


def _read_past(loader: StreamDescription, position: Position) -> None:
    """Reads all earlier passes again, each with its own epoch and seeds."""
    head, total = None, sum(run.epochs * run.asked for run in position.past)
    with progress_bar(loader.context, total) as bar:
        for run in position.past:
            for epoch in range(run.first, run.first + run.epochs):
                loader.set_epoch(epoch)
                start, left = loader.seed_epoch(Position(epoch)), run.asked
                for cycle in range(run.passes) if run.passes else count():  # format version 1 knows only the total
                    counts = not run.passes or cycle == run.passes - 1
                    reader = StreamReader(loader, start._replace(cycle=cycle))
                    while (left or not counts) and reader.read():
                        left -= counts
                        bar.update()
                    reader.close()
                    head = reader.position.head
                    if not left or not reader.position.batches:
                        break
    if position.previous is not None and position.previous.head not in (None, head):
        loader.context.warn(
            "changed",
            f"On rank {loader.context.ranks.rank}, the epochs of {loader.name} are windows on one iterator, and reading"
            " it again does not give the batches from before the checkpoint. It cannot resume exactly, and may repeat"
            f" or miss samples. Seed its shuffling, or give it a `state_dict`. {loader.context.resume_cure}",
            everywhere=True,
        )
