"""Trains a character-level language model on a mix of three sources, in batches with a budget of tokens.

The job stops inside its epoch on two ranks, and three ranks finish it.
"""

import logging
import random
import tempfile
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader

from lightning_data import LengthBatchSampler, MixSampler, Trainer

# Leave out Lightning's start-up lines, its advice on workers, and torch's warnings about Lightning's own code.
for package in ("pytorch_lightning", "lightning_fabric"):
    logging.getLogger(package).setLevel(logging.WARNING)
warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")

PAD = 0
# The batches that are left after this step divide among three ranks. Otherwise the last step repeats some as padding.
STOP = 27


def story():
    words = (["the cat", "a dog", "my aunt"], ["sees", "follows", "feeds"], ["a bird.", "the goat.", "nobody."])
    return " ".join(random.choice(each) for _ in range(random.randint(1, 6)) for each in words)


def counting():
    return " ".join(map(str, range(random.randint(3, 20))))


def addition():
    a, b = random.randrange(50), random.randrange(50)
    return f"{a}+{b}={a + b}"


# An epoch of 2,000 samples with these weights takes each of the first two sources once, and the small one twice.
SOURCES, SIZES, WEIGHTS = (story, counting, addition), (1200, 600, 100), (0.6, 0.3, 0.1)


def pad(samples):
    ids, texts = zip(*samples, strict=True)
    rows = [torch.tensor(list(text.encode())) for text in texts]
    return torch.tensor(ids), pad_sequence(rows, batch_first=True, padding_value=PAD)


def make_loader():
    ids = iter(range(sum(SIZES)))
    dataset = ConcatDataset(
        [(next(ids), write()) for _ in range(size)] for write, size in zip(SOURCES, SIZES, strict=True)
    )
    mixed = MixSampler(dataset, WEIGHTS, num_samples=2000)
    batches = LengthBatchSampler([len(text) for _, text in dataset], max_tokens=1024, sampler=mixed)
    return DataLoader(dataset, batch_sampler=batches, collate_fn=pad)


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(128, 32), nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 128)
        self.register_buffer("times_seen", torch.zeros(sum(SIZES), dtype=torch.long))  # goes into the checkpoint

    def training_step(self, batch):
        ids, tokens = batch
        reduce, targets = self.trainer.strategy.reduce, tokens[:, 1:]
        logits = self.head(self.rnn(self.embed(tokens[:, :-1]))[0])
        total = nn.functional.cross_entropy(logits.transpose(1, 2), targets, ignore_index=PAD, reduction="sum")
        # DDP averages the ranks' gradients. Dividing by their mean number of targets gives each token the same weight.
        loss = total / reduce((targets != PAD).sum().float(), reduce_op="mean")

        self.times_seen += reduce(ids.bincount(minlength=len(self.times_seen)), reduce_op="sum")
        if self.global_step % 10 == 0:
            mean = reduce(loss.detach().clone(), reduce_op="mean")
            self.print(f"step {self.global_step:2} on {self.trainer.world_size} ranks: loss {mean:.2f}", flush=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def fit(ranks, loader, folder, max_steps=-1, ckpt_path=None):
    trainer = Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_fork",
        max_epochs=1,
        max_steps=max_steps,
        callbacks=pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=STOP, save_top_k=0, save_last=True),
        logger=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := LanguageModel(), loader, ckpt_path=ckpt_path)
    return model.times_seen, trainer.data_report()


if __name__ == "__main__":
    pl.seed_everything(0)
    loader = make_loader()
    with tempfile.TemporaryDirectory() as folder:
        seen, _ = fit(2, loader, folder, max_steps=STOP)
        print(f"stopped after {seen.sum()} of 2000 samples", flush=True)
        seen, report = fit(3, loader, folder, ckpt_path=Path(folder, "last.ckpt"))

    print("\nWhat the two jobs trained on:\n")
    for source, weight, times in zip(SOURCES, WEIGHTS, seen.split(SIZES), strict=True):
        print(
            f"{source.__name__}: weight {weight}, {times.sum() / seen.sum():.1%} of the samples;"
            f" each of its {len(times)} was seen {' or '.join(map(str, times.unique().tolist()))} time(s)"
        )
    print(f"\nThe second job's data, from trainer.data_report():\n\n{report}")
