"""Runs drawn programs in two ways that must agree. A failure prints the program and the first events that differ.

`DIFFERENTIAL_SEEDS=17` runs one seed, and `DIFFERENTIAL_SEEDS=0:500` a range.
"""

import math
import os
import random
from collections import Counter, defaultdict
from itertools import zip_longest

import pytest
import pytorch_lightning as pl

from tests.differential.programs import SHUFFLES, draw
from tests.differential.running import trace

pytestmark = pytest.mark.filterwarnings("ignore")

BATCHES = ("train", "val", "test", "predict")


def seeds(quick):
    first, _, end = os.environ.get("DIFFERENTIAL_SEEDS", f"0:{quick}").partition(":")
    return pytest.mark.parametrize("seed", range(int(first), int(end or int(first) + 1)))


def drawn(seed, comparison):
    program = draw(seed, comparison)
    print(f"{program}\n\nRepeat with: DIFFERENTIAL_SEEDS={seed} pytest tests/differential -k {comparison}")
    return program


def only(events, *kinds):
    return [event for event in events if event["event"] in kinds]


def assert_same(what, **two):
    """Two lists of events are equal, their `value`s to rounding."""
    for n, (a, b) in enumerate(zip_longest(*two.values(), fillvalue={})):
        close = math.isclose(a.get("value", 0), b.get("value", 0), rel_tol=1e-5, abs_tol=1e-7)
        if not close or {**a, "value": 0} != {**b, "value": 0}:
            lines = [f"{what} differ at event {n}"]
            for name, events in two.items():
                nearby = list(enumerate([*events, "(the end)"]))[max(0, n - 2) : n + 3]
                lines += [f"{name}:", *(f"{'>' if i == n else ' '} {event}" for i, event in nearby)]
            pytest.fail("\n".join(lines), pytrace=False)


def is_epoch_value(event):
    return event["event"] == "log" and "_step" not in event["name"] and not event["name"].startswith("lr-")


def saving_later(events):
    """Stock's events, with each save moved behind the module's `on_train_batch_end` that follows it."""
    events = list(events)
    for n in range(len(events) - 1):
        if events[n]["event"] == "save" and events[n + 1].get("name") == "module.on_train_batch_end":
            events[n], events[n + 1] = events[n + 1], events[n]
    return events


def pass_length(loader, program):
    drops = loader.drop_last and loader.kind != "batch sampler"
    return loader.size // program.batch if drops else math.ceil(loader.size / program.batch)


def without_orders(events, program):
    """Hides a shuffle's indices, but says whether an epoch's first ones are distinct and which epoch they repeat."""
    if program.flags.get("overfit_batches"):  # which turns shuffling off
        return events
    hidden, fits, heads = [], 0, defaultdict(list)
    for event in events:
        fits += event["event"] == "weights"
        if event["event"] == "train":
            event = {**event, "parts": list(event["parts"])}
            for n, loader in enumerate(program.train):
                if loader.kind in SHUFFLES:
                    heads[n, fits, event["epoch"]] += [sample % 100 for sample in event["parts"][n]]
                    event["parts"][n] = [sample // 100 for sample in event["parts"][n]]
                elif program.reshuffles(loader) and event["batch"] >= pass_length(loader, program):
                    event["parts"][n] = [sample // 100 for sample in event["parts"][n]]
        hidden.append(event)
    first_seen = {}
    for key, indices in heads.items():
        loader = program.train[key[0]]
        one_pass = indices[: loader.size - loader.size % program.batch * loader.drop_last]
        valid = max(indices) < 10 if loader.kind == "weighted" else len(set(one_pass)) == len(one_pass)
        repeats = first_seen.setdefault((key[0], *one_pass), key) if len(one_pass) >= 8 else "too short to tell"
        hidden.append({"loader, fit, epoch": key, "valid": valid, "same order as": repeats})
    return hidden


def without_first_builds(events):
    """A loader that `configure_optimizers` asks for can serve for training, which saves a call of the hook."""
    return [event for event in events if event.get("name") != "train_dataloader" or event["step"]]


@seeds(20)
def test_one_device_matches_stock(seed):
    program = drawn(seed, "stock")
    stock, ours = saving_later(trace(program, "stock", kind=pl.Trainer)), trace(program, "ours")
    if "plans by len" in program.habits:
        stock, ours = without_first_builds(stock), without_first_builds(ours)
    assert_same("Traces", stock=without_orders(stock, program), ours=without_orders(ours, program))


def gathered(events, kind, *keys):
    """The samples of all ranks, by these keys of an event and by member."""
    samples = defaultdict(Counter)
    for event in only(events, kind):
        for n, part in enumerate(event["parts"]):
            samples[(*(event[key] for key in keys), n)].update(part)
    return dict(samples)


@seeds(8)
def test_several_ranks_match_one(seed):
    program = drawn(seed, "ranks")
    one, several = trace(program, "one"), trace(program, "several", program.ranks)
    if program.splits:
        assert_shared_out(program, one, several)
    else:
        assert_each_rank_reads_all(program, one, several)


def assert_each_rank_reads_all(program, one, several):
    def batches(events, rank):
        own = [{**event, "rank": 0, "inference": None} for event in only(events, *BATCHES) if event["rank"] == rank]
        return without_orders(own, program)  # Lightning turns inference mode off on gloo

    for rank in range(program.ranks):
        assert_same(f"The batches of rank {rank}", one=batches(one, 0), several=batches(several, rank))


def assert_shared_out(program, one, several):
    wanted, got = (gathered(events, "train", "epoch", "step", "batch") for events in (one, several))
    assert list(got) == list(wanted)
    for where, samples in wanted.items():
        room = 0 if samples.total() in (0, program.batch) else program.batch - samples.total()
        if program.train[where[-1]].kind != "batch sampler":  # which is padded with whole batches
            room = min(room, program.ranks - 1)
        assert samples <= got[where] and got[where].total() <= samples.total() + room, (
            f"{where}: {samples}, {got[where]}"
        )
    padded = got != wanted

    for stage in ("val", "test", "predict"):
        wanted, got = (gathered(events, stage, "call", "epoch", "step", "loader") for events in (one, several))
        if stage == "val" and program.compute_every:  # a rank without a sample replays one
            wanted, got = ({where: set(samples) for where, samples in each.items()} for each in (wanted, got))
        assert got == wanted, stage

    def results(events):
        values = [event for event in events if is_epoch_value(event) and "local" not in event["name"]]
        values = [event for event in values if not (padded and event["name"].startswith("train"))]
        return values + [event for event in only(events, "plan") if event["rank"] == 0]

    assert_same("Results", one=results(one), several=results(several))


def draw_save(program, events):
    """The position of a save from which the run should go on as it did."""
    last = max(n for n, event in enumerate(events) if event["event"] == "train")
    by_saver = defaultdict(list)
    for n, event in enumerate(events[:last] if program.stops_early else events):
        # Lightning does not restore the learning rate of weight averaging, which begins in epoch 1.
        if event["event"] == "save" and not ("average weights" in program.callbacks and event["epoch"]):
            by_saver[event["file"].split("-")[0]].append(n)
    if not by_saver:
        pytest.skip("the run stops before its first save")
    dice = random.Random(program.seed)
    return dice.choice(by_saver[dice.choice([*by_saver, *["steps"] * ("steps" in by_saver)])])


@seeds(6)
def test_a_resumed_run_matches_the_unbroken_one(seed):
    program = drawn(seed, "resume")
    whole = trace(program, "whole", program.ranks)
    first = [event for event in whole if event["rank"] == 0]
    position = draw_save(program, first)
    save, later = first[position], first[position:]
    print(f"Resumed from {save['file']}")
    resumed = trace(program, "resumed", program.ranks, ckpt_path=f"whole/{save['file']}")

    on_last_batch = all(event["epoch"] > save["epoch"] for event in only(later, "train"))
    skips_end = save["file"].startswith("epochs") or (on_last_batch and "keeps outputs" in program.habits)

    def comparable(event):
        if is_epoch_value(event) and event["name"].startswith("train") and event["epoch"] == save["epoch"]:
            return not skips_end and "list" not in event["name"]  # lists cover only the batches since the resume
        return is_epoch_value(event) or event["event"] in (*BATCHES, "weights")

    for rank in range(program.ranks):
        wanted, got = ([event for event in events if event["rank"] == rank] for events in (whole, resumed))
        dumps = [n for n, event in enumerate(wanted) if event["event"] == "dump"]
        # A checkpoint holds no gradients, so one from inside an accumulation window goes back to the window's start.
        window = [n for n, event in enumerate(wanted) if event["event"] == "train" and event["step"] == save["step"]]
        start = min([dumps[only(first, "save").index(save)], *window])
        wanted, got = list(filter(comparable, wanted[start:])), list(filter(comparable, got))
        assert_same(f"The traces of rank {rank}", unbroken=wanted, resumed=got)
