"""Runs readers in one process, so that many histories can be tried. `test_file_stream.py` has real ranks."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from lightning_data import FileStream, mix, pack
from lightning_data.objects.text import to_text
from lightning_data.pretraining.files.events import ReaderEvents
from lightning_data.pretraining.files.plan import Plan
from lightning_data.pretraining.reading.stages import Readers, Reading, stages_of
from lightning_data.pretraining.reading.states import completed, redealt


class Job:
    """All readers of a stream."""

    def __init__(self, stream, readers, seed=0):
        self.root, self.seed = stages_of(stream), seed
        self.start(completed(None, self.root, seed, Readers.of(0, 1, readers)).workers)

    def start(self, states):
        self.readings = [Reading(state, lambda _: ReaderEvents()) for state in states]
        self.items = [self.root.open(reading) for reading in self.readings]

    def states(self):
        return [{**each.start, **{key: take() for key, take in each.states.items()}} for each in self.readings]

    def resume(self, readers):
        states = self.states()
        same = readers == len(states)
        self.start(states if same else redealt(states, self.root, Readers.of(0, 1, readers)).workers)

    def take(self, counts):
        return [item for items, count in zip(self.items, counts, strict=True) for item in islice(items, count)]

    def rest(self):
        return self.take([None] * len(self.items))


def drawn_files(draw):
    sizes = [draw.choice([0, 1, 2, 7, 30, 60]) for _ in range(draw.choice([1, 2, 3, 9, 25]))]
    sizes[0] += 1
    items = [[(file, item) for item in range(size)] for file, size in enumerate(sizes)]
    return items, {"shuffle": draw.random() < 0.7, "buffer_size": draw.choice([1, 3, 16, 1000])}


def wander(job, draw, most):
    """Reads unevenly, and resumes on other numbers of readers."""
    given = []
    for _ in range(draw.randrange(1, 7)):
        given += job.take([draw.randrange(most) for _ in job.items])
        job.resume(draw.choice([1, 2, 3, 4, 7, 12]))
    return given


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_each_item_comes_once_however_often_the_readers_change(seed):
    draw, transformed = random.Random(seed), []
    items, settings = drawn_files(draw)

    def transform(item):
        transformed.append(item)
        return item

    job = Job(FileStream(range(len(items)), items.__getitem__, transform=transform, **settings), draw.randrange(1, 8))
    given = wander(job, draw, 8) + job.rest()
    assert sorted(given) == sorted(transformed) == [item for own in items for item in own]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(30))
def test_each_item_comes_once_in_each_pass_of_an_endless_stream(seed):
    draw = random.Random(seed)
    items, settings = drawn_files(draw)
    job = Job(FileStream(range(len(items)), items.__getitem__, repeat=True, **settings), draw.randrange(1, 8))
    given = wander(job, draw, 25)
    job.resume(len(job.items) + 1)
    job.resume(1)  # one reader finishes the passes that others have begun before it begins another
    all_items = [item for own in items for item in own]
    passes = Plan.decode(job.states()[0]["FileStream"]["plan"]).first_whole_pass + 1
    counts = Counter(given + job.take([passes * len(all_items) - len(given)]))
    assert counts == dict.fromkeys(all_items, passes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(15))
def test_the_same_readers_go_on_exactly_from_every_item(seed):
    draw = random.Random(seed)
    items, settings = drawn_files(draw)
    files = FileStream(range(len(items)), items.__getitem__, repeat=draw.random() < 0.5, **settings)
    whole, broken = Job(files, 2), Job(files, 2)
    for job in (whole, broken):
        job.take([2, 1])
        job.resume(3)
    for _ in range(40):
        broken.resume(3)
        assert broken.take([1, 2, 1]) == whole.take([1, 2, 1])


def documents(count, longest, first=1, seed=0):
    ends = first + np.cumsum(np.random.default_rng(seed).integers(0, longest + 1, count))
    return [list(range(start, end)) for start, end in zip([first, *ends], ends, strict=False)]


def tokens(rows):
    return [token for row in rows for token in row["input_ids"][row["document_ids"] > 0].tolist()]


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_each_token_comes_once_however_often_the_readers_change(seed, split):
    draw, texts = random.Random(seed), documents(600, 40 if split else 16, seed=seed)
    stream = FileStream(range(6), lambda file: texts[file::6], shuffle=True, buffer_size=20)
    job = Job(pack(stream, 16, split=split), draw.randrange(1, 8))
    assert sorted(tokens(wander(job, draw, 8) + job.rest())) == [token for text in texts for token in text]


def test_a_mix_of_packed_sources_keeps_its_shares_and_repeats_nothing_on_other_readers():
    texts = {"short": documents(3000, 4), "long": documents(200, 300, first=10**6)}
    sources = {name: pack(FileStream(range(5), lambda n, own=own: own[n::5]), 16) for name, own in texts.items()}
    job, given = Job(mix(sources, [3, 1]), 2), []
    for readers in (3, 1, 7):
        given += tokens(job.take([40] * len(job.items)))
        job.resume(readers)
    assert len(set(given)) == len(given) and sum(token < 10**6 for token in given) == 0.75 * len(given)


@pytest.mark.parametrize("sigma, mean", [(0.5, 0.24), (1.0, 0.24), (0.3, 0.24), (1.0, 0.05), (1.5, 0.2)])
@pytest.mark.parametrize("length", [256, 4096])
def test_whole_documents_fill_the_rows_of_a_stream(sigma, mean, length):
    sizes = np.random.default_rng(0).lognormal(np.log(mean * length) - sigma**2 / 2, sigma, 3000).clip(1, length)
    rows = list(pack((np.ones(int(size), int) for size in sizes), length, split=False))
    assert sum(int(row["document_ids"].max()) for row in rows) == len(sizes)
    assert sizes.astype(int).sum() >= 0.98 * len(rows) * length


def test_a_late_resume_over_many_files_opens_few_and_stores_little():
    opened = []

    def read(file):
        opened.append(file)
        return range(3 * file, 3 * file + 3)

    job = Job(FileStream(range(20_000), read, shuffle=True, buffer_size=30), 4)
    given = job.take([13_000, 14_000, 12_000, 13_500])
    for readers in (4, 3, 3):
        job.resume(readers)
        opened.clear()
        given += job.take([1] * readers)
        assert len(opened) <= 14 * readers
        assert sum(len(to_text(part)) for part in job.states()[0]["FileStream"].values()) < 5000
    assert sorted(given + job.rest()) == list(range(60_000))


def test_the_order_of_items_is_the_one_that_checkpoints_refer_to():
    job = Job(FileStream(range(6), lambda file: range(10 * file, 10 * file + 3), shuffle=True, buffer_size=4), 2)
    assert job.rest() == [11, 40, 10, 20, 41, 42, 12, 21, 22, 31, 30, 50, 0, 2, 51, 32, 1, 52]
