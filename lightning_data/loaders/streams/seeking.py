"""Brings a stream to a position: by a checked state, by reading and skipping, or by trusting the user's own code."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count

from lightning_data.loaders.batch import Batch
from lightning_data.loaders.position import Bookmark, PassEnd, Position
from lightning_data.loaders.reading import ended_early, progress_bar
from lightning_data.loaders.streams import reweighting
from lightning_data.loaders.streams.batch_digests import batch_digest
from lightning_data.loaders.streams.description import StreamDescription
from lightning_data.loaders.streams.mix_bookmarks import extended
from lightning_data.loaders.streams.reader import StreamReader, has_begun
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.stream_stage import StreamStage
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.workers.config import StreamState, WorkerState
from lightning_data.workers.mix_passes import MixPasses
from lightning_data.workers.stream_states import SavedState, forget_loads, with_counts_reset, without_counts

Reached = tuple[StreamReader, Batch | None]  # a reader, and the batch that it has just read


def reach(loader: StreamDescription, target: Position, ranks: Ranks) -> Reached:
    """Returns a reader that has passed ``target``, and the first batch after it. A collective."""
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
    initial, undo_load, mixed = None, None, _has_mix_states(loader)
    if bookmark is not None:
        initial = _state_now(loader) if bookmark.digests else None
        if not _checks_every_source(loader, target, bookmark):
            if (reached := _read_past_bookmark(loader, target, bookmark)) is not None:
                return reached
            _reset(loader, initial)
        if mixed and not loader.workers:  # a worker does that itself
            undo_load = partial(forget_loads, loader.stream)
        if _reuses_loaded_state(loader, target, bookmark):
            undo_load = partial(_undo_load, loader, initial)
        if (reached := _from_bookmark(loader, target, bookmark)) is not None:
            reached[0].after_pass = undo_load
            return reached
        _reset(loader, initial)
        _replay_in_workers(loader, target)
    reader, batch = _from_start(loader, target)
    if bookmark and previous and _has_state(previous) and not (batch and _begins_alike(batch.position, target)):
        reader.close()
        loader.stop_workers()
        _replay_pass_end(loader, target, previous, initial)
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
            _reset(loader, initial)
        reader, batch = reached or _from_start(loader, target)
        reader.after_pass = undo_load
    loader.context.warn(
        "changed",
        f"On rank {loader.context.ranks.rank}, {loader.name} does not begin with the batch that it began with before"
        f" the checkpoint. It {way}, which may repeat or miss samples. Seed its shuffling and augmentation, or give it"
        " a `state_dict` that holds its whole position.",
        everywhere=True,
    )
    return reader, batch


def _has_mix_states(loader: StreamDescription) -> bool:
    return loader.keeps_stream_states and bool(loader.mix_shares())


def _is_mix(loader: StreamDescription) -> bool:
    """Returns whether its states are all those of a mix's sources, which the mix tries out itself as it loads them."""
    stream = loader.stream
    return isinstance(stream, StreamStage) and stream._dealt_stream() is None and _has_mix_states(loader)


def _checks_every_source(loader: StreamDescription, target: Position, bookmark: Bookmark) -> bool:
    """Returns whether each source of a mix that is yet to be read has turns in the batches that check a bookmark."""
    return bookmark.complete and bookmark.batches >= reweighting.latest_return(target.weights, loader.mix_shares())


def _read_past_bookmark(loader: StreamDescription, target: Position, bookmark: Bookmark) -> Reached | None:
    """Reads from the start. Returns None if that does not give the first batch and those after the bookmark."""
    _replay_in_workers(loader, target)
    reader, batch = _from_start(loader, target)
    if batch is not None and _begins_alike(batch.position, target):
        with progress_bar(loader.context, bookmark.batches) as bar:
            while reader.position.batches < bookmark.batches and reader.read():
                bar.update()
        batch, alike = _read_checked(loader, reader, bookmark)
        if alike:
            return reader, batch
    reader.close()
    return None


def _replay_in_workers(loader: StreamDescription, target: Position) -> None:
    """Leaves a mix in new workers as the last pass left it. Its first batch need not show where all sources are."""
    if loader.workers and _has_mix_states(loader) and target.previous and _has_state(target.previous):
        _replay_pass_end(loader, target, target.previous, None)


def _begins_alike(now: Position, then: Position) -> bool:
    if then.head is None:  # it was saved with other ranks, workers or batches
        return then.stream.first_item in (None, now.stream.first_item)
    return now.head == then.head


def _from_bookmark(
    loader: StreamDescription, target: Position, bookmark: Bookmark, checked: bool = True
) -> Reached | None:
    """Starts at a state. Returns None if it fails or, if ``checked``, does not give the batches that followed it."""
    generators.restore_all(loader.stream_generators(), target.stream.generators)
    reader = StreamReader(loader, target, bookmark, checked and bool(bookmark.digests))
    try:
        batch, alike = _read_checked(loader, reader, bookmark)
        if alike or not checked:
            return reader, batch
    except Exception:  # a state that fails gives no batch; an error of the stream's own comes again without it
        if loader.keeps_own_state and not bookmark.digests:
            raise
    reader.close()
    return None


def _read_checked(loader: StreamDescription, reader: StreamReader, bookmark: Bookmark) -> tuple[Batch | None, bool]:
    """Reads the batches that followed a bookmark, or else one. Returns the last, and whether all are as they were."""
    batches = [reader.read() for _ in bookmark.digests or [None]]
    pairs = zip(filter(None, batches), bookmark.digests, strict=False)
    digests = tuple(batch_digest(loader.context, batch.data, stored, sampled=True) for batch, stored in pairs)
    batch, found = batches[-1], bookmark._replace(further=0, further_digest=0)
    while batch is not None and found.further < bookmark.further:
        if (batch := reader.read()) is not None:
            found = extended(found, fingerprint(batch.data, sampled=True))
    return batch, bookmark.digests in ((), digests) and found == bookmark


def _from_start(loader: StreamDescription, target: Position) -> Reached:
    if has_begun(target):
        generators.restore_all(loader.stream_generators(), target.stream.generators)
    reader = StreamReader(loader, target)
    batch = reader.read()
    if batch is None and reader.finished and loader.state_holder is not None:  # it only ended its last pass
        reader = StreamReader(loader, target)
        batch = reader.read()
    return reader, batch


def catch_up(loader: StreamDescription, position: Position) -> None:
    """Leaves the stream as the passes before ``position`` left it."""
    previous = position.previous
    if previous is not None and _has_state(previous):
        # A bookmark would hold the whole state. If a mix's fails, its first batch need not show where all sources are.
        if position.stream.bookmark is None or (_has_mix_states(loader) and not loader.workers):
            if previous.bookmark is not None and loader.keeps_stream_states:
                alone = replace(loader.seeds, held_ranks=Ranks())  # other ranks may have no pass to play again
                position = position._replace(seeds=alone.read())
            _replay_pass_end(loader, position, previous, _state_now(loader))
    elif loader.continuous or position.past:
        _read_past(loader, position)
    elif previous is not None and previous.changed_itself and not (position.restored_by_user or position.batches):
        loader.context.warn(
            "drifts",
            f"The stream in {loader.name} changes its own attributes as it is read, which checkpoints do not hold. If"
            " its order depends on them, it differs from that of an unbroken run. Derive it from `set_epoch` or from"
            " the global generators and shuffle a copy rather than in place, or give it a `state_dict` of plain data.",
        )


def last_bookmark(loader: StreamDescription, reader: StreamReader) -> Bookmark | None:
    """Returns the bookmark from which a resume replays the end of this pass.

    States that the pass has not moved, such as a count of epochs, are marked as ended, so that they are only loaded.
    """
    bookmark, first = reader.position.stream.bookmark, reader.first_state
    if bookmark is not None and reader.finished and _is_mix(loader):  # only the turn that found the end is replayed
        return Bookmark(reader.position.batches, reader.state)
    if bookmark is None or first is None or _digests(loader, first) != _digests(loader, reader.state):
        return bookmark
    workers = (WorkerState(worker.saved and _as_ended(loader, worker.saved)) for worker in reader.state.workers)
    return bookmark._replace(state=StreamState(tuple(workers)))


def _as_ended(loader: StreamDescription, data: bytes) -> bytes:
    saved = SavedState.loads(data)
    return saved._replace(state=with_counts_reset(loader.stream, saved.state), ended=True).dumps()


def _has_state(end: PassEnd) -> bool:
    return bool(end.state or end.bookmark)


def _replay_pass_end(loader: StreamDescription, position: Position, end: PassEnd, initial: bytes | None) -> None:
    """Plays the end of the last pass again, as some streams go on where it was cut short and others start over."""
    holder = loader.state_holder
    if end.bookmark is not None and loader.keeps_stream_states:
        start = Position(position.epoch, seeds=position.seeds, weights=reweighting.as_of(position.weights, 1))
        if _reuses_loaded_state(loader, start, end.bookmark):
            return _undo_load(loader, initial)
        if holder is None or not (end.finished or _is_mix(loader)):
            batches = end.bookmark.checked_batches + (loader.workers if end.finished else 0)
            try:
                _state_digests_after(loader, start, end.bookmark, batches)
            except Exception as error:
                loader.stop_workers()
                if holder is None and not end.finished:
                    _warn_not_loaded(loader, error)
            if holder is None:
                return
            if _digest(loader, _state_now(loader)) == _digest(loader, end.state) or _starts_over(loader, start):
                return forget_loads(loader.stream)
    _load_between_passes(loader, end.state)
    if end.state is not None and not end.finished and loader.keeps_own_state:
        iter(loader.loader)  # takes up the pass that was cut short, so that the next call does what it did then


def _starts_over(loader: StreamDescription, position: Position) -> bool:
    """Returns whether two passes begin alike. Loading the state in which one was cut short would then lose samples."""
    with suppress(Exception):  # it is then given that state
        first, second = (_state_digests_after(loader, position, None, 1) for _ in range(2))
        return first == second
    return False


def _reuses_loaded_state(loader: StreamDescription, position: Position, bookmark: Bookmark) -> bool:
    """Returns whether the dataset begins every pass at a loaded state, and not only the next one."""
    if not (loader.keeps_stream_states and loader.outlives_passes and bookmark.digests) or _is_mix(loader):
        return False
    with suppress(Exception):  # a state that fails is found out when it is checked
        starts = (bookmark, None, None) if loader.workers else (bookmark, None)  # workers' turns shift after a load
        *_, first, second = (_state_digests_after(loader, position, each, len(bookmark.digests)) for each in starts)
        return first == second != _digests(loader, bookmark.state)
    return False


def _reset(loader: StreamDescription, initial: bytes | None) -> None:
    """Stops the workers, and gives the stream the state that it had before a bookmark was loaded."""
    loader.stop_workers()
    _load_between_passes(loader, initial)


def _undo_load(loader: StreamDescription, initial: bytes | None) -> None:
    _reset(loader, initial)
    if initial is None and not loader.workers:
        loader.context.warn(
            "changed",
            f"The stream in {loader.name} begins every epoch at the state that the checkpoint gave it, so samples are"
            " missed. Let `__iter__` use a loaded state only once, or let `state_dict` work before the first item.",
        )


def _state_digests_after(
    loader: StreamDescription, position: Position, bookmark: Bookmark | None, batches: int
) -> list[int]:
    with closing(StreamReader(loader, position, bookmark)) as reader:
        reader.compares_workers = False
        for _ in range(batches):
            reader.read()
        return _digests(loader, reader.state)


def _state_now(loader: StreamDescription) -> bytes | None:
    with suppress(Exception):  # some streams have no state before they are read
        return None if loader.state_holder is None else SavedState(loader.state_holder.state_dict()).dumps()
    return None


def _load_between_passes(loader: StreamDescription, state: bytes | None) -> None:
    if state is None or loader.state_holder is None:
        return
    MixPasses(loader.stream, loader.mix_plans(Position())).attach()
    try:
        loader.load_state(loader.state_holder, PassEnd(state))
    except Exception as error:
        if loader.keeps_own_state:  # stock Lightning fails on a loader's state too, but never loads a dataset's
            raise
        if _digest(loader, state) != _digest(loader, _state_now(loader)):
            _warn_not_loaded(loader, error)
    forget_loads(loader.stream)  # the next pass has its own counts and seed
    for splitter in loader.splitters:
        if splitter.notes is not None:
            splitter.notes.forget_first()  # a mix has opened its sources under no pass's seeds


def _warn_not_loaded(loader: StreamDescription, error: Exception) -> None:
    loader.context.warn(
        "changed",
        f"The stream in {loader.name} does not take its own state back ({error!r}), so it may repeat or miss samples."
        " Let `load_state_dict` accept what `state_dict` returns.",
    )


def _digests(loader: StreamDescription, state: StreamState) -> list[int]:
    return [_digest(loader, worker.saved) for worker in state.workers]


def _digest(loader: StreamDescription, saved: bytes | None) -> int:
    """Returns a digest of what the user's streams have put into a saved state."""
    return fingerprint(saved and without_counts(loader.stream, SavedState.loads(saved).state))


def _read_past(loader: StreamDescription, position: Position) -> None:
    """Reads all earlier passes again, each with its own epoch and seeds."""
    head, total = None, sum(run.epochs * run.asked for run in position.past)
    passes_ago = sum(run.epochs * run.passes for run in position.past)
    stored = None if position.previous is None else position.previous.head
    with progress_bar(loader.context, total) as bar:
        for run in position.past:
            for epoch in range(run.first, run.first + run.epochs):
                loader.set_epoch(epoch)
                start, left = loader.seed_epoch(Position(epoch)), run.asked
                for cycle in range(run.passes) if run.passes else count():  # format version 1 knows only the total
                    counted = not run.passes or cycle == run.passes - 1
                    start = start._replace(weights=reweighting.as_of(position.weights, passes_ago))
                    passes_ago -= 1
                    reader = StreamReader(loader, start._replace(cycle=cycle, head=stored))
                    while (left or not counted) and reader.read():
                        if counted:
                            left -= 1
                        bar.update()
                    reader.close()
                    head = reader.position.head if reader.position.batches else None
                    if not left or not reader.position.batches:
                        break
    if stored not in (None, head):
        loader.context.warn(
            "changed",
            f"On rank {loader.context.ranks.rank}, the epochs of {loader.name} are windows on one iterator, and reading"
            " it again does not give the batches from before the checkpoint. It cannot resume exactly, and may repeat"
            f" or miss samples. Seed its shuffling, or give it a `state_dict`. {loader.context.resume_cure}",
            everywhere=True,
        )
