from functools import partial

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils.data import DataLoader
from transformers import (
    BatchEncoding,
    DataCollatorForLanguageModeling,
    DataCollatorWithPadding,
    PreTrainedTokenizerFast,
)
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, LengthGroupedSampler

from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, N

WORDS = ["[PAD]", "[UNK]", "[MASK]", *"abcdefgh"]
TEXTS = [{"id": i, "input_ids": [3 + (i + j) % 8 for j in range(2 + i % 7)]} for i in range(N)]


def tokenizer():
    words = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]")


def grouped(sampler=LengthGroupedSampler, **settings):
    collate = DataCollatorWithPadding(tokenizer())
    return DataLoader(TEXTS, BATCH, sampler=sampler(BATCH, TEXTS, **settings), collate_fn=collate)


def grouped_by_own_generator():
    return grouped(generator=torch.Generator().manual_seed(3))


def masked(workers=0, seed=None):
    collate = DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5, seed=seed)
    return DataLoader(TEXTS, BATCH, shuffle=True, collate_fn=collate, num_workers=workers)


class TextModel(promises.Model):
    def ids(self, batch):
        assert isinstance(batch, BatchEncoding)
        assert batch["attention_mask"].sum(1).tolist() == (2 + batch["id"] % 7).tolist()
        return batch["id"]


class MaskedModel(TextModel):
    def ids(self, batch):
        """The fraction tells which tokens are masked."""
        chosen = batch["labels"] != -100
        return super().ids(batch) + (chosen / 2 ** torch.arange(1, chosen.shape[1] + 1)).sum(1)


@pytest.mark.parametrize("build", [grouped, grouped_by_own_generator])
def test_length_groups_train_and_resume(build):
    assert promises.assert_trains_and_resumes(build, TextModel, padding=1)["split"] == "samples"


def test_length_groups_evaluate():
    promises.assert_evaluates(grouped, model=TextModel)


def test_a_distributed_sampler_is_not_split_again():
    build = partial(grouped, DistributedLengthGroupedSampler)
    assert promises.assert_trains_and_resumes(build, TextModel, padding=1)["split"] == "own"


@pytest.mark.parametrize("workers", [0, 2])
def test_masks_resume(workers):
    promises.assert_trains_and_resumes(partial(masked, workers), MaskedModel, padding=1)
    assert len(set(kit.seen())) > N


def test_masked_texts_evaluate():
    promises.assert_evaluates(masked, model=MaskedModel)


def test_a_collator_with_its_own_seed_trains_in_workers():
    promises.assert_trains(partial(masked, 2, seed=7), model=MaskedModel, padding=1)
