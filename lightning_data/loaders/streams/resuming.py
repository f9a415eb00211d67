"""Three ways to a position in a stream: load a state and check it, read and skip, or trust the user's own code."""

from itertools import count
from typing import TYPE_CHECKING

from lightning_data.loaders.batch import Batch
from lightning_data.loaders.position import RESUME_CURE, Bookmark, PassEnd, Position
from lightning_data.loaders.reading import ended_early, progress_bar
from lightning_data.loaders.streams.reader import StreamReader
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.workers.stream_states import SavedState

if TYPE_CHECKING:
    from lightning_data.loaders.streams.loader import StreamLoader

Reached = tuple[StreamReader, Batch | None]  # a reader, and the batch that it has just read


def reach(loader: "StreamLoader", target: Position, ranks: Ranks) -> Reached:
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


def _nearest(loader: "StreamLoader", target: Position) -> Reached:
    """Starts the loader as near to the position as it can be shown to be right."""
    bookmark, holder = target.stream.bookmark, loader.state_holder
    if bookmark is not None:
        untouched = SavedState(holder.state_dict()).dumps() if holder is not None and bookmark.digests else None
        if (reached := _from_bookmark(loader, target, bookmark)) is not None:
            return reached
        loader.stop_workers()
        if target.previous is not None and (target.previous.state or target.previous.bookmark):
            _end_as_before(loader, target, target.previous)
        elif untouched is not None:
            loader.load_state(holder, PassEnd(untouched))
    reader, batch = _from_start(loader, target)
    if batch is None or not target.batches or _begins_alike(batch.position, target):
        return reader, batch
    if target.moved:
        reader.position = batch.position._replace(batches=target.batches + 1, head=target.head)
        return reader, batch._replace(position=reader.position)
    way = "goes on from its `state_dict`, which" if bookmark else f"skips {target.batches} batches, which"
    loader.context.warn(
        "changed",
        f"On rank {loader.context.ranks.rank}, {loader.name} does not begin with the batch that it began with before"
        f" the checkpoint. It {way} may repeat or miss samples. Seed its shuffling and augmentation, or give it a"
        " `state_dict` that holds its whole position.",
        everywhere=True,
    )
    if bookmark is None:
        return reader, batch
    reader.close()
    loader.stop_workers()
    return _from_bookmark(loader, target, bookmark._replace(digests=())) or _from_start(loader, target)


def _begins_alike(now: Position, then: Position) -> bool:
    if then.head is None:  # on another shape
        return then.stream.first_item in (None, now.stream.first_item)
    return now.head == then.head


def _from_bookmark(loader: "StreamLoader", target: Position, bookmark: Bookmark) -> Reached | None:
    """None if the state does not give the batches that followed it."""
    generators.restore_all(loader.stream_generators(), target.stream.generators)
    reader = StreamReader(loader, target, bookmark)
    try:
        batches = [reader.read() for _ in bookmark.digests or [None]]
    except Exception:
        if loader.keeps_own_state and not bookmark.digests:
            raise
        batches = []  # a state that fails gives no batch; an error of the stream's own comes again without it
    digests = tuple(fingerprint(batch.data, sampled=True) for batch in batches if batch is not None)
    if batches and bookmark.digests in ((), digests):
        return reader, batches[-1]
    reader.close()
    return None


def _from_start(loader: "StreamLoader", target: Position) -> Reached:
    if target.batches:
        generators.restore_all(loader.stream_generators(), target.stream.generators)
    reader = StreamReader(loader, target)
    batch = reader.read()
    if batch is None and reader.finished and loader.state_holder is not None:  # it first had to end its last pass
        reader = StreamReader(loader, target)
        batch = reader.read()
    return reader, batch


def catch_up(loader: "StreamLoader", position: Position) -> None:
    previous = position.previous
    if previous is not None and (previous.state or previous.bookmark):
        if position.stream.bookmark is None:  # or that says it all
            _end_as_before(loader, position, previous)
    elif loader.continuous:
        _read_past(loader, position)
    elif previous is not None and previous.drifts and not (position.moved or position.batches):
        loader.context.warn(
            "drifts",
            f"The stream in {loader.name} changes its own attributes as it is read, which checkpoints do not hold. If"
            " its order depends on them, it differs from that of an unbroken run. Derive it from `set_epoch` or from"
            " the global generators and shuffle a copy rather than in place, or give it a `state_dict` of plain data.",
        )


def _end_as_before(loader: "StreamLoader", position: Position, end: PassEnd) -> None:
    """Some streams go on where their last pass was cut short and others start over, so that end is played again."""
    holder = loader.state_holder
    if end.bookmark is not None and loader.keeps_stream_states and (holder is None or not end.finished):
        reader = StreamReader(loader, Position(position.epoch, seeds=loader.seeds.read()), end.bookmark)
        for _ in range(len(end.bookmark.digests) + end.finished * loader.workers):
            reader.read()
        reader.close()
        if holder is None or _fingerprint_of(holder.state_dict()) == _fingerprint_of(end.state):
            return
    if holder is not None and end.state is not None:
        loader.load_state(holder, end)
        if not end.finished and loader.keeps_own_state:
            iter(loader.loader)  # takes up the pass that was cut short, so that the next call does what it did then


def _fingerprint_of(state: object) -> int:
    """Without what `shard` adds to a stream's state."""
    state = SavedState.loads(state).state if isinstance(state, bytes) else state
    return fingerprint(state["source"] if isinstance(state, dict) and {"source", "by_rank"} <= set(state) else state)


def _read_past(loader: "StreamLoader", position: Position) -> None:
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
            f" or miss samples. Seed its shuffling, or give it a `state_dict`. {RESUME_CURE}",
            everywhere=True,
        )
