"""Breaks a drawn run over `FileStream`, `mix` and `pack` several times. `DIFFERENTIAL_SEEDS` picks the seeds."""

from collections import Counter, defaultdict

import pytest
import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_data import FileStream
from tests.differential.files import SOURCE, Shape, draw_program
from tests.differential.test_differential import assert_same, seeds
from tests.kit import Recorder, note, notes, trainer, warned

pytestmark = pytest.mark.filterwarnings("ignore")


class NotesRows(Recorder):
    def training_step(self, batch):
        note(self.tag, rank=self.global_rank, epoch=self.current_epoch, step=self.global_step, rows=batch.tolist())
        return self.weight.square().sum()

    def validation_step(self, batch):
        pass


def fit(program, tag, run, shape, **settings):
    """Each run has another seed: the checkpoint must hold all."""
    pl.seed_everything(program.seed + run, verbose=False)
    settings = {"max_epochs": -1, "reload_dataloaders_every_n_epochs": int(program.reloads), **settings}
    validation = DataLoader(FileStream([3, 1], range), 2) if "val_check_interval" in settings else None
    checkpoint = f"{tag}/run{run - 1}.ckpt" if run else None
    trainer(shape.ranks, **settings).fit(
        NotesRows(tag), lambda: program.loader(shape), validation, ckpt_path=checkpoint
    )


def train(program, tag, ends):
    for run, (end, shape) in enumerate(zip(ends, program.shapes, strict=False)):
        saver = pl.callbacks.ModelCheckpoint(tag, f"run{run}", every_n_train_steps=end)
        fit(program, tag, run, shape, max_steps=end, callbacks=[saver], **program.flags)
    return sorted(notes(tag), key=lambda event: (event["step"], event["rank"]))


def tokens_of(events):
    return [token for event in events for token, _ in event["rows"]]


def assert_finite_sources_repeat_nothing_in_an_epoch(program, events):
    by_epoch = defaultdict(Counter)
    for event in events:
        by_epoch[event["epoch"]].update(
            each for each in tokens_of([event]) if not program.sources[each // SOURCE].repeat
        )
    for epoch, counts in by_epoch.items():
        assert max(counts.values(), default=1) == 1, f"epoch {epoch} repeats {[*(counts - Counter(set(counts)))]}"


def go_on_alone(program, run, **settings):
    """Returns the tokens that one reader gets from the checkpoint of that run on."""
    before = len(notes("broken"))
    fit(program, "broken", run + 1, Shape(1, 0, 64), **settings)
    return tokens_of(notes("broken")[before:])


def assert_one_reader_finishes_the_epoch(program, events):
    """On several ranks an epoch's end drops items, so the first epoch is left to one, from its latest break."""
    inside = {event["step"] for event in events if not event["epoch"]}
    for run, end in [(run, end) for run, end in enumerate(program.ends) if {end, end + 1} <= inside][-1:]:
        given = tokens_of(event for event in events if event["step"] < end) + go_on_alone(program, run, max_epochs=1)
        assert Counter(given) == Counter(program.sources[0].tokens())


def assert_one_reader_finishes_the_passes(program, events):
    """It finishes all passes that others have begun before it begins another, so all tokens come equally often."""
    given = tokens_of(events) + go_on_alone(program, len(program.ends) - 1, max_steps=program.ends[-1] + 30)
    for source in program.sources:
        own, counts = [token for token in given if token // SOURCE == source.number], dict.fromkeys(source.tokens(), 0)
        times = {*(counts | Counter(own[: len(own) - len(own) % len(counts)])).values()}
        # Whole documents wait in a pool, which may span a few passes of a small source.
        assert max(times) - min(times) <= (0 if program.split or "pack" not in program.tree else 3), source


@seeds(2)
def test_a_run_over_files_that_is_broken_several_times_trains_on_the_right_data(seed):
    program = draw_program(seed)
    print(f"{program}\n\nRepeat with: DIFFERENTIAL_SEEDS={seed} pytest tests/differential/test_files.py")
    broken = train(program, "broken", program.ends)
    assert {event["step"] for event in broken} == set(range(program.ends[-1]))
    if len(set(program.shapes)) == 1:
        assert_same("The batches", unbroken=train(program, "whole", program.ends[-1:]), broken=broken)
    if program.tree != "indexable pack":  # its last step is filled up with repeats
        assert_finite_sources_repeat_nothing_in_an_epoch(program, broken)
    if program.is_endless:
        assert_one_reader_finishes_the_passes(program, broken)
    elif len(program.sources) == 1:
        assert_one_reader_finishes_the_epoch(program, broken)
    assert not warned("gives other items")
