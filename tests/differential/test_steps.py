"""Draws `skip_steps` for a program, and asks `batches_at` for its steps. `test_differential.py` says how to run it."""

import random
import warnings
from dataclasses import replace

import pytest

from lightning_data import batches_at
from tests.differential.data import Data, ids, members
from tests.differential.programs import STREAMS
from tests.differential.running import trace
from tests.differential.test_differential import assert_same, drawn, only, seeds

pytestmark = pytest.mark.filterwarnings("ignore")

STOPPERS = ("max_steps", "max_time", "fast_dev_run")
DATA_HABITS = {"fills a buffer", "swaps a member", "changes its own loader", "sets epochs"}
DATA_HABITS |= {"reseeds when an epoch starts", "reseeds when an epoch ends"}


def by_epochs(program):
    """The program without what ends it by steps, or must happen at the end of an epoch that a skip may leave out."""
    flags = {name: value for name, value in program.flags.items() if name not in STOPPERS}
    flags["max_epochs"] = max(flags.get("max_epochs") or 0, 2)
    callbacks = [name for name in program.callbacks if name not in ("stop early", "average weights")]
    habits = [name for name in program.habits if name != "reseeds when an epoch ends"]
    return replace(program, flags=flags, callbacks=callbacks, habits=habits, calls=[])


def of_rank(events, rank, *kinds):
    return [event for event in only(events, *kinds) if event["rank"] == rank]


def draw_skips(dice, steps):
    return {dice.randrange(steps): dice.randint(1, max(steps * 2 // 3, 1)) for _ in range(dice.choice([1, 1, 2]))}


def after_skips(events, skips):
    kept = []
    for step in range(events[-1]["step"] + 1):
        source = step + sum(steps for at, steps in skips.items() if at <= step)
        kept += [{**event, "step": step} for event in events if event["step"] == source]
    return kept


def draw_save(dice, events):
    saves = of_rank(events, 0, "save")
    return dice.choice(saves) if saves else pytest.skip("the run saves nothing")


@seeds(1)
def test_a_run_with_skips_has_the_later_batches_and_resumes(seed):
    program, dice = by_epochs(drawn(seed, "resume")), random.Random(seed)
    whole = trace(program, "whole", program.ranks)
    skips = draw_skips(dice, only(whole, "train")[-1]["step"] + 1)
    print(f"skip_steps={skips}")
    program = replace(program, flags={**program.flags, "data": {"skip_steps": skips}})
    skipping = trace(program, "skips", program.ranks)
    for rank in range(program.ranks):
        wanted = after_skips(of_rank(whole, rank, "train"), skips)
        assert_same(f"The batches of rank {rank}", wanted=wanted, got=of_rank(skipping, rank, "train"))

    save = draw_save(dice, skipping)
    print(f"Resumed from {save['file']}")
    resumed = trace(program, "resumed", program.ranks, ckpt_path=f"skips/{save['file']}")
    for rank in range(program.ranks):
        wanted, got = (
            [
                each
                for each in of_rank(events, rank, "train", "val")
                if each["step"] >= save["step"] + (each["event"] == "val")
            ]
            for events in (skipping, resumed)
        )
        assert_same(f"The traces of rank {rank}", unbroken=wanted, resumed=got)


@seeds(2)
def test_batches_at_gives_the_batches_of_the_run_or_says_that_it_cannot(seed):
    program, dice = by_epochs(drawn(seed, "resume")), random.Random(seed)
    train = [replace(each, kind="shuffle") if each.kind in STREAMS else each for each in program.train]
    skips = draw_skips(dice, 8) if dice.random() < 0.3 else {}
    program = replace(program, train=train, flags={**program.flags, "data": {"skip_steps": skips}})
    events = trace(program, "run", program.ranks)
    save, trained = draw_save(dice, events), only(events, "train")
    print(f"skip_steps={skips}, from {save['file']}")
    loader = Data(program, program.ranks, lambda *_, **__: None).train_dataloader()
    changes_data, served = DATA_HABITS & set(program.habits), []
    for step in sorted({event["step"] for event in trained}):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                got = batches_at(loader, f"run/{save['file']}", step=step)
            except ValueError as error:
                assert "not among" in str(error) or changes_data or not program.splits, error
                continue
        served.append(step)
        doubts = [each for each in caught if "`batches_at` may not" in str(each.message)]
        if not (doubts and (changes_data or program.flags.get("reload_dataloaders_every_n_epochs"))):
            wanted = sorted(
                (each for each in trained if each["step"] == step), key=lambda at: (at["batch"], at["rank"])
            )
            parts = [(each.rank, [ids(part) for part in members(each.data)]) for each in got]
            assert parts == [(each["rank"], each["parts"]) for each in wanted], step
    resumes = [each for each in trained if each["step"] == save["step"]]
    assert save["step"] in served or not resumes or changes_data or save["step"] in skips or not program.splits
