"""A run's draws follow the generator at the call, or what the user seeds before the build."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

from tests.kit import Augmented, Ids, Recorder, save_every, seen, trainer, warned
from tests.sources import HoldsGenerator, shuffled


def fit(tag, ranks=1, model=Recorder, loader=None, **settings):
    trainer(ranks, **settings).fit(model(tag), loader or DataLoader(Augmented(12), 4 // ranks, shuffle=True))
    return [sorted(map(int, seen(tag, step=step))) for step in range(3)]


def test_an_ensemble_differs_by_member_and_not_by_devices():
    orders = {}
    for ranks in (1, 2):
        pl.seed_everything(3)
        orders[ranks] = [fit(f"{ranks}-{member}", ranks) for member in range(3)]
    assert orders[1] == orders[2] and len(set(map(str, orders[1]))) == 3
    assert not warned("seed")


def test_members_on_a_ddp_strategy_with_one_device_differ():
    pl.seed_everything(3)
    assert fit("a", strategy="ddp_fork_find_unused_parameters_true") != fit(
        "b", strategy="ddp_fork_find_unused_parameters_true"
    )


@pytest.mark.parametrize(("call", "ranks"), [("test", 2), ("predict", 1)])
def test_each_evaluation_draws_anew_until_the_user_seeds_again(call, ranks):
    for tag in "abc":
        if tag != "b":
            pl.seed_everything(5)
        options = {"verbose": False} if call == "test" else {"return_predictions": False}
        getattr(trainer(ranks), call)(Recorder(tag), DataLoader(Augmented(4), 2), **options)
    assert sorted(seen("a")) == sorted(seen("c")) and set(seen("a")).isdisjoint(seen("b"))


def test_a_restored_generator_state_repeats_a_run():
    state = torch.get_rng_state()
    fit("a", loader=shuffled(num_workers=1))
    torch.set_rng_state(state)
    fit("b", loader=shuffled(num_workers=1))
    assert seen("a") == seen("b")


@pytest.mark.parametrize("hook", ["setup", "configure_model", "configure_optimizers", "on_fit_start", "prepare_data"])
def test_seeding_in_a_hook_before_the_build_counts_instead(hook):
    def seeds(self, *_, **__):
        pl.seed_everything(11)
        return Recorder.configure_optimizers(self) if hook == "configure_optimizers" else None

    model = type("Seeds", (Recorder,), {hook: seeds})
    assert fit("a", model=model) == fit("b", model=model) == fit("c", model=model)
    assert seen("a") == seen("b")


def test_seeding_by_rank_in_setup_gives_the_order_of_rank_0():
    class ByRank(Recorder):
        def setup(self, stage):
            pl.seed_everything(20 + self.global_rank)

    assert fit("one", 1, ByRank) == fit("two", 2, ByRank)


def test_a_trainer_that_is_given_more_epochs_draws_anew():
    run, loader = trainer(1), shuffled()
    for tag in "abc":
        run.fit(Recorder(tag), loader)
        run.fit_loop.epoch_progress.reset()
    assert len({tuple(map(int, seen(tag))) for tag in "abc"}) == 3


def test_a_resumed_run_keeps_its_seed_whatever_setup_seeds():
    class Seeds(Recorder):
        def setup(self, stage):
            pl.seed_everything(len(self.tag))

    fit("whole", model=Seeds, callbacks=[save_every(1)], max_epochs=2)
    trainer(1, max_epochs=2).fit(Seeds(), DataLoader(Augmented(12), 4, shuffle=True), ckpt_path="ckpt/1.ckpt")
    assert seen() == seen("whole")[4:]


def with_torch_generator(make):
    generator = torch.Generator()
    return make(generator), generator.manual_seed


def with_numpy_generator():
    sampler = HoldsGenerator()
    return DataLoader(Ids(24), 6, sampler=sampler), lambda seed: setattr(sampler, "rng", np.random.default_rng(seed))


GENERATORS = {
    "shuffle": lambda: with_torch_generator(lambda g: DataLoader(Ids(24), 6, shuffle=True, generator=g)),
    "persistent": lambda: with_torch_generator(
        lambda g: DataLoader(Ids(24), 6, shuffle=True, generator=g, num_workers=1, persistent_workers=True)
    ),
    "weighted": lambda: with_torch_generator(
        lambda g: DataLoader(Ids(24), 6, sampler=WeightedRandomSampler([1] * 24, 24, generator=g))
    ),
    "subset": lambda: with_torch_generator(lambda g: DataLoader(Ids(24), 6, sampler=SubsetRandomSampler(range(24), g))),
    "replaced": with_numpy_generator,
}


@pytest.mark.parametrize(("kind", "ranks"), [*((kind, 1) for kind in GENERATORS), ("shuffle", 2), ("replaced", 2)])
def test_a_generator_counts_as_of_each_epochs_start(kind, ranks):
    loader, reseed = GENERATORS[kind]()

    class Reseeds(Recorder):
        def on_train_epoch_start(self):
            if self.current_epoch < 3:
                reseed(self.current_epoch % 2)

    trainer(ranks, max_epochs=4).fit(Reseeds(), loader)
    first, second, third, fourth = (seen(epoch=epoch, rank=0) for epoch in range(4))
    assert first == third and second != first != fourth


def test_members_that_share_a_loader_with_a_generator_differ():
    loader = DataLoader(Ids(12), 4, shuffle=True, generator=torch.Generator().manual_seed(0))
    assert fit("a", loader=loader) != fit("b", loader=loader)


@pytest.mark.parametrize("isolated", [torch.random.fork_rng, isolate_rng])
@pytest.mark.parametrize("number", [0, 42])
def test_a_seed_that_setup_undoes_does_not_count(isolated, number):
    class Splits(Recorder):
        def setup(self, stage):
            with isolated():
                torch.manual_seed(number)

    pl.seed_everything(0)
    plain = [fit("a"), fit("b")]
    pl.seed_everything(0)
    assert [fit("c", model=Splits), fit("d", model=Splits)] == plain and plain[0] != plain[1]


def test_seeding_through_torch_random_counts_each_time():
    class Seeds(Recorder):
        def setup(self, stage):
            torch.random.manual_seed(42)

    assert fit("a", model=Seeds) == fit("b", model=Seeds)


@pytest.mark.parametrize(("ranks", "had_one"), [(1, False), (2, True)])
def test_a_generator_that_is_assigned_to_the_shuffle_counts(ranks, had_one):
    class Assigns(Recorder):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.sampler.generator = torch.Generator().manual_seed(self.current_epoch % 2)

    loader = DataLoader(Ids(24), 6, shuffle=True, generator=torch.Generator() if had_one else None)
    trainer(ranks, max_epochs=3).fit(Assigns(), loader)
    assert seen(epoch=0, rank=0) == seen(epoch=2, rank=0) != seen(epoch=1, rank=0)


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start"])
def test_a_run_that_assigns_a_generator_resumes_exactly(hook):
    def assign(run, _):
        run.train_dataloader.sampler.generator = torch.Generator().manual_seed(run.max_epochs)

    for tag, path in (("whole", None), ("run", "ckpt/4.ckpt")):
        run = trainer(1, max_epochs=3, callbacks=[save_every(1), pl.callbacks.LambdaCallback(**{hook: assign})])
        run.fit(Recorder(tag), DataLoader(Ids(12), 4, shuffle=True), ckpt_path=path)
    assert seen() == seen("whole")[16:]


def test_the_tuners_trials_leave_the_generator_as_it_was():
    model, before = Recorder(), torch.get_rng_state()
    model.lr = 0.1
    pl.tuner.Tuner(trainer(1)).lr_find(model, DataLoader(Ids(4), shuffle=True), num_training=4)
    assert torch.equal(torch.get_rng_state(), before)
