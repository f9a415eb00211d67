"""Breaks a drawn run several times, and checks what it trained on. `DIFFERENTIAL_SEEDS` picks the seeds here too."""

from collections import Counter, defaultdict

import pytest
import pytorch_lightning as pl

from tests.differential.crossings import Crossing, Source, draw_crossing, rows_of
from tests.differential.test_differential import assert_same, seeds
from tests.kit import Recorder, note, notes, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class NotesRows(Recorder):
    def training_step(self, batch):
        note(self.tag, rank=self.global_rank, epoch=self.current_epoch, step=self.global_step, rows=rows_of(batch))
        return self.weight.square().sum()


def train(program, tag, ends):
    """Trains up to each of these steps in a run of its own. Each has another seed: the checkpoint must hold all."""
    checkpoint = None
    for run, end in enumerate(ends):
        pl.seed_everything(program.seed + run, verbose=False)
        saver = pl.callbacks.ModelCheckpoint(tag, f"run{run}", every_n_train_steps=end)
        settings = {"max_steps": end, "max_epochs": -1, "callbacks": [saver], **program.flags}
        trainer(program.ranks, options=program.options, **settings).fit(
            NotesRows(tag), program.loader(run), ckpt_path=checkpoint
        )
        checkpoint = f"{tag}/run{run}.ckpt"
    return sorted(notes(tag), key=lambda event: (event["step"], event["rank"]))


def ids_of(events):
    return [each for event in events for each, _ in event["rows"]]


def assert_tables_are_as_on_stock(program, events):
    once = [source for source in program.sources if source.kind == "DrawsOnce"]
    wanted = {i: value for each in once for i, value in zip(each.ids, each.table(each.new_generator()), strict=True)}
    assert all(drawn == wanted.get(each, drawn) for event in events for each, drawn in event["rows"])


def assert_streams_repeat_nothing_in_an_epoch(events):
    by_epoch = defaultdict(list)
    for event in events:
        by_epoch[event["epoch"]] += ids_of([event])
    for epoch, ids in by_epoch.items():
        assert len(set(ids)) == len(ids), f"epoch {epoch} has {sorted(ids)}"


def assert_ordered_streams_skip_nothing(program, events):
    """Each reader has a part of its own, which it must have read from the start without a gap."""
    readers = program.ranks * max(program.workers, 1)
    ordered = {
        source.number for source in program.sources if source.kind in ("Stream", "HasState", "HasStateAndShards")
    }
    read = defaultdict(list)
    for event in events:
        for each in ids_of([event]):
            if each // 1000 in ordered:
                read[event["epoch"], each // 1000, each % 1000 % readers].append(each % 1000 // readers)
    assert all(turns == list(range(len(turns))) for turns in read.values()), dict(read)


def assert_sources_go_on(program, events):
    """No sample of a source comes again before all its others have come."""
    counts = Counter()
    for step in range(program.steps):
        counts.update(ids_of(event for event in events if event["step"] == step))
        for source in program.sources:
            times = [counts[each] for each in source.ids]
            assert max(times) - min(times) <= 1, f"after step {step}, source {source.number} has {times}"


def assert_each_run_has_its_weights(program, events):
    for weights, start, end in zip(
        program.weights, [0, *program.breaks], [*program.breaks, program.steps], strict=True
    ):
        own = [event for event in events if start <= event["step"] < end]
        counts = Counter(each // 1000 for each in ids_of(own))
        room = 2
        if program.order == "mix":  # each reader takes its own turns, anew in each epoch
            room *= program.ranks * max(program.workers, 1) * len({event["epoch"] for event in own})
        for number, weight in enumerate(weights):
            assert abs(counts[number] - counts.total() * weight / sum(weights)) < room, f"from step {start}: {counts}"


@seeds(8)
def test_a_run_that_is_broken_several_times_trains_on_the_right_data(seed):
    program = draw_crossing(seed)
    print(f"{program}\n\nRepeat with: DIFFERENTIAL_SEEDS={seed} pytest tests/differential/test_crossings.py")
    assert_right_data(program)


def forgetful(order, **changes):
    sources = [Source("ForgetsItsBuffer", 0, 10, "python"), Source("Stream", 1, 13, "python")]
    plain = {"ranks": 1, "workers": 0, "persistent": False, "batch_type": "tensor", "refills": False, "options": {}}
    return Crossing(0, order, sources, [[1, 2]] * 2, steps=6, **plain, **changes)


def test_a_source_of_a_mix_whose_state_fails_its_check_is_read_from_its_start():
    assert_right_data(forgetful("mix", breaks=[3], batch_size=4, flags={}))


def test_a_stream_with_such_a_state_starts_over_after_a_limited_epoch():
    assert_right_data(forgetful("stream", breaks=[3], batch_size=2, flags={"limit_train_batches": 3}))


def assert_right_data(program):
    broken = train(program, "broken", [*program.breaks, program.steps])
    assert {event["step"] for event in broken} == set(range(program.steps))
    if not program.reweighs:
        assert_same("The batches", unbroken=train(program, "whole", [program.steps]), broken=broken)
    assert_tables_are_as_on_stock(program, broken)
    if program.order in ("stream", "mix"):
        assert_streams_repeat_nothing_in_an_epoch(broken)
    if program.order == "mix":
        assert_ordered_streams_skip_nothing(program, broken)
    if program.order == "MixSampler":
        assert_sources_go_on(program, broken)
    if program.order in ("MixSampler", "mix"):
        assert_each_run_has_its_weights(program, broken)
