"""`gather_outputs` gives every rank each sample's row once, in one device's order."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, DataLoader

from lightning_data import CombinedLoader, DataConnector, MixSampler, shard
from tests.kit import (
    Ids,
    Stream,
    Validating,
    batches,
    note,
    start_ranks,
    trainer,
    wait_for,
    warned,
)
from tests.loops.front_ends import evaluate, on_ranks

Pair = namedtuple("Pair", "scores names")


def gathered(outputs, loader=None):
    loader = DataConnector().prepare_dataloader(loader or DataLoader(Ids(3), 2), "val")
    return loader.gather_outputs([outputs(batch) for batch in loader])


def test_the_entry_keeps_its_structure_and_types():
    def outputs(batch):
        boxes = [{"box": torch.ones(i + 1, requires_grad=True)} for i in batch.tolist()]
        return {
            "pair": Pair(batch[:, None].expand(-1, 2).bfloat16(), [*map(str, batch.tolist())]),
            7: (batch.numpy(), boxes),
        }

    result = gathered(outputs)
    assert result["pair"].scores.tolist() == [[0, 0], [1, 1], [2, 2]] and result["pair"].scores.dtype is torch.bfloat16
    assert result["pair"].names == ["0", "1", "2"] and type(result[7][0]) is np.ndarray
    assert [(len(each["box"]), each["box"].requires_grad) for each in result[7][1]] == [
        (1, False),
        (2, False),
        (3, False),
    ]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda batch: {"loss": batch.sum()}, r"`outputs\[0\]\['loss'\]` has no dimensions"),
        (lambda batch: (batch, 0.5), r"`outputs\[0\]\[1\]` is a `float`"),
        (lambda batch: [batch, batch], r"`outputs\[1\]` has 2 rows, and its step had 1 samples"),
        (lambda batch: {"x": torch.ones(len(batch), len(batch))}, r"\['x'\]` is a tensor with rows of shape \(1,\) in"),
        (lambda batch: {len(batch): batch}, r"\[1\]` is in some entries only"),
    ],
)
def test_a_leaf_that_does_not_fit_is_named(outputs, message):
    with pytest.raises(ValueError, match=message):
        gathered(outputs)


def test_a_models_output_that_is_both_a_dict_and_a_dataclass_and_collated_text_are_taken():
    @dataclass
    class Output(OrderedDict):
        logits: object = None
        loss: object = None

        def __post_init__(self):
            self["logits"] = self.logits

    loader = DataLoader([(0, "a"), (1, "b"), (2, "c")], 2)
    output, names = gathered(lambda batch: (Output(batch[0]), batch[1]), loader)
    assert output["logits"].tolist() == [0, 1, 2] and names == ["a", "b", "c"]


def test_ready_made_batches_may_have_any_number_of_rows():
    data = [torch.arange(3), torch.arange(3, 4), torch.arange(4, 6)]
    for loader in (DataLoader(data, None), DataLoader(shard(data), None), [[0, 1, 2], [3], [4, 5]]):
        assert gathered(torch.as_tensor, loader).tolist() == list(range(6))


def test_a_mistake_on_one_rank_raises_on_all():
    def program():
        loader = DataConnector().prepare_dataloader(DataLoader(Ids(4)), "val")
        with pytest.raises(ValueError, match="on rank 1, `outputs` has 1 entries, and the latest pass had 2 steps"):
            loader.gather_outputs(list(loader)[dist.get_rank() :])
        with pytest.raises(
            ValueError, match=r"rows of shape \(1,\) in one step and a tensor with rows of shape \(2,\)"
        ):
            loader.gather_outputs([torch.ones(1, 1 + dist.get_rank()) for _ in loader])

    on_ranks(2, program)


class Gathers(pl.LightningModule):
    """Gathers after each of many loaders, in one launch."""

    def __init__(self, communicates):
        super().__init__()
        self.communicates, self.outputs = communicates, {}

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        if self.communicates:
            dist.barrier()
        self.outputs.setdefault(dataloader_idx, []).append(batch)

    def on_test_epoch_end(self):
        for at in range(len(self.trainer.test_dataloaders)):
            note("gathered", loader=at, ids=self.trainer.gather_outputs(self.outputs.get(at, []), at).tolist())


@pytest.mark.parametrize("how", ["uneven", "communicates", "padded"])
def test_every_way_to_cut_the_last_steps_keeps_the_order(how):
    shapes = [(size, width, False) for size in range(1, 15) for width in (1, 2, 4)] + [(11, 2, True), (14, 4, True)]
    loaders = [
        DataLoader(range(size)[::-1], width, drop_last=drops)
        for size, width, drops in shapes[: -2 if how == "padded" else None]
    ]
    trainer(3, options={"exact_evaluation": how != "padded"}).test(
        Gathers(how == "communicates"), loaders, verbose=False
    )
    for at, loader in enumerate(loaders):
        assert batches("gathered", loader=at) == [torch.cat(list(loader)).tolist()] * 3, shapes[at]


@pytest.mark.parametrize("exact", [True, False])
def test_a_sampler_that_repeats_or_groups_gives_the_rows_of_one_device(exact):
    def make():
        data = ConcatDataset([range(3), range(10, 20)])
        return DataLoader(data, 2, sampler=MixSampler(data, [1, 1], num_samples=15, group_size=2))

    for ranks in (1, 3):
        torch.manual_seed(0)
        evaluate("plain", ranks, make, exact_evaluation=exact)
    one, *several = batches("gathered")
    assert several == [one] * 3 and len(one) == 15 > len(set(one))


@pytest.mark.parametrize("mode", ["max_size", "max_size_cycle", "min_size"])
def test_a_member_of_a_combined_loader_is_gathered_by_its_index(mode):
    class Members(pl.LightningModule):
        outputs = []

        def test_step(self, batch):
            self.outputs.append(batch)

        def on_test_epoch_end(self):
            for at in (0, 1):
                note(
                    "gathered",
                    loader=at,
                    ids=self.trainer.gather_outputs([each[at] for each in self.outputs], at).tolist(),
                )

    trainer().test(Members(), CombinedLoader([DataLoader(Ids(9), 2), DataLoader(Ids(3), 2)], mode), verbose=False)
    assert batches("gathered", loader=0) == [list(range(4 if mode == "min_size" else 9))] * 2
    assert batches("gathered", loader=1) == [[0, 1, 2]] * 2


def test_each_validation_of_a_fit_is_gathered_the_sanity_check_too():
    class Collects(Validating):
        def on_validation_start(self):
            self.outputs = []

        def validation_step(self, batch):
            self.outputs.append(batch)

        def on_validation_epoch_end(self):
            note("gathered", rank=self.global_rank, ids=self.trainer.gather_outputs(self.outputs).tolist())

    trainer(max_epochs=2, num_sanity_val_steps=1).fit(Collects(), DataLoader(Ids(2)), DataLoader(shard(Stream(7)), 2))
    assert batches("gathered", rank=1) == [[0, 1, 2, 3], list(range(7)), list(range(7))]


def test_what_predict_returns_is_gathered_after_the_run():
    class Predicts(pl.LightningModule):
        def predict_step(self, batch):
            dist.barrier()
            return batch

    def rank():
        run = trainer(2, "ddp")
        note("gathered", ids=run.gather_outputs(run.predict(Predicts(), DataLoader(Ids(5), 2))).tolist())

    assert wait_for(start_ranks(rank)) == [0, 0] and batches("gathered") == [list(range(5))] * 2


def test_a_call_without_an_evaluation_or_with_another_index_is_refused():
    run = trainer(1)
    with pytest.raises(RuntimeError, match="needs a validation, test or prediction"):
        run.gather_outputs([])
    run.validate(Validating(), DataLoader(Ids(2)), verbose=False)
    with pytest.raises(ValueError, match="dataloader_idx=1"):
        run.gather_outputs([], 1)


def test_the_warning_about_a_filled_gather_names_it():
    class Fills(Validating):
        def on_validation_epoch_end(self):
            self.all_gather(torch.ones(1 + self.global_rank))

    trainer().validate(Fills(), DataLoader(Ids(3)), verbose=False)
    assert "gather_outputs" in warned("met unequal lengths")[0]
