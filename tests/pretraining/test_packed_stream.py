"""`pack` over other streams than `FileStream`."""

import random
from collections import Counter

import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import DataConnector, mix, pack, shard
from tests.kit import Recorder, assert_once, raises, save_every, seen, trainer
from tests.pretraining.corpus import all_tokens, cases, document, fit, our_warnings, steps, tokens_of


class Documents(IterableDataset):
    def __init__(self, *bounds):
        self.ids = range(*bounds)

    def __iter__(self):
        return map(document, random.sample(self.ids, len(self.ids)))


class Cursor(Documents):
    """It rewinds itself at its end."""

    done = 0

    def __iter__(self):
        while self.done < len(self.ids):
            self.done += 1
            yield document(self.ids[self.done - 1])
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def long_cursor(first, *_):
    return Cursor(10 * first, 10 * first + 300)


NESTINGS = {
    "shard(pack)": lambda source, split: shard(pack(source(24), 8, split=split)),
    "pack(shard)": lambda source, split: pack(shard(source(24)), 8, split=split),
    "mix of packs": lambda source, split: shard(
        mix([pack(source(16), 8, split=split), pack(source(100, 140), 8, split=split)], [2, 1])
    ),
    "pack of a mix": lambda source, split: shard(pack(mix([source(16), source(100, 140)], [2, 1]), 8, split=split)),
}


def rows(dataset, workers=0, **settings):
    return DataLoader(dataset, 1, num_workers=workers, collate_fn=tokens_of, **settings)


@cases("source", Documents, Cursor)
def test_each_token_comes_once(source):
    trainer().test(Recorder(), rows(shard(pack(source(24), 8)), 2), verbose=False)
    assert_once(seen(), all_tokens(range(24)))
    assert not our_warnings()


def assert_resumes_at_every_step(make, epochs=2):
    def run(loader, first):
        for epoch in range(first, epochs):
            for batch in loader:
                yield epoch, batch.tolist()

    whole, found, states = DataConnector().prepare_dataloader(make()), [], []
    for each in run(whole, 0):
        found.append(each)
        states.append(whole.state_dict())
    for step, state in enumerate(states):
        if found[step][0] and step % 4:
            continue
        resumed = DataConnector().prepare_dataloader(make())
        resumed.load_state_dict(state)
        assert list(run(resumed, found[step][0])) == found[step + 1 :], f"after step {step}"


@pytest.mark.filterwarnings("error::UserWarning")
@cases("split", False, True)
@cases("source", Cursor, Documents)
@cases("nesting", *NESTINGS)
def test_it_resumes_at_every_step(nesting, source, split):
    assert_resumes_at_every_step(lambda: rows(NESTINGS[nesting](source, split)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("nesting, split", [("shard(pack)", True), ("shard(pack)", False), ("mix of packs", False)])
def test_it_resumes_at_every_step_in_workers(nesting, split, persistent):
    assert_resumes_at_every_step(lambda: rows(NESTINGS[nesting](Cursor, split), 2, persistent_workers=persistent))


@cases("source", Documents, Cursor)
@cases("nesting", "shard(pack)", "pack of a mix")
def test_ranks_resume_on_the_same_shape_and_refuse_another(nesting, source):
    def make():
        return rows(NESTINGS[nesting](source, True))

    fit("whole", make(), 2, max_epochs=2, callbacks=[save_every(3)])
    assert max(Counter(seen("whole", epoch=0)).values()) == 1
    fit("rest", make(), 2, 3, max_epochs=2)
    assert steps("rest") == steps("whole", 3) and not our_warnings()
    with raises(RuntimeError, "Cannot resume"):
        fit("other", make(), 1, 3)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("nesting, split", [("shard(pack)", True), ("mix of packs", False)])
def test_a_source_that_goes_on_after_a_limited_epoch_resumes(nesting, split, workers):
    def make():
        return rows(NESTINGS[nesting](long_cursor, split), workers, persistent_workers=workers > 0)

    flags = {"max_epochs": 3, "limit_train_batches": 3}
    fit("whole", make(), callbacks=[save_every(1)], **flags)
    for step in (3, 4, 6):
        fit(f"from{step}", make(), 1, step, **flags)
        assert steps(f"from{step}") == steps("whole", step)
    assert not our_warnings()


@pytest.mark.parametrize("source", [Documents, Cursor])
def test_a_mix_of_packs_resumes_with_other_weights(source):
    def make(weights):
        return rows(shard(mix([pack(source(60), 8), pack(source(100, 160), 8)], weights)))

    fit("first", make([3, 1]), max_steps=8, callbacks=[save_every(8)])
    fit("rest", make([1, 3]), 1, 8, max_steps=16)
    assert max(Counter(seen("first") + seen("rest")).values()) == 1 and not our_warnings()
    assert sum(token > 1000 for token in seen("rest")) == 6 * 8


def test_a_generator_resumes():
    def make():
        return rows(shard(pack((document(item) for item in range(24)), 8)))

    fit("whole", make(), 2, callbacks=[save_every(3)])
    fit("rest", make(), 2, 3)
    assert steps("rest") == steps("whole", 3)
