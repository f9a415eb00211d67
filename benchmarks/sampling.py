"""`LengthBatchSampler` beside other ways to batch sequences, and both of our samplers on large datasets.

All times are the CPU time of one process with one torch thread.
"""

import multiprocessing
import re
import tempfile
import time
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, RandomSampler

from benchmarks.contenders import QUIET
from benchmarks.scale import move_checkpoint
from benchmarks.workloads import Idle, Trivial
from lightning_data import LengthBatchSampler, MixSampler, Trainer

BATCH, LONGEST, VOCABULARY, WIDTH = 32, 512, 256, 64
SEQUENCES = 6400  # the fewest for which `LengthGroupedSampler` sorts its full 50 batches at a time


def log_normal(size):
    return np.random.default_rng(0).lognormal(np.log(64), 0.8, size).clip(2, LONGEST).astype(np.int64)


def length_grouped():
    """Returns a factory, so that the import is not timed."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return lambda sizes: BatchSampler(LengthGroupedSampler(BATCH, lengths=sizes), BATCH, drop_last=False)


PEERS = {"LengthGroupedSampler": length_grouped} if find_spec("transformers") else {}


def in_new_process(function, *arguments):
    """It has a new seed and no freed memory to reuse, and leaves this process small for the benchmarks that fork."""
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, (1,)) as pool:
        return pool.apply(function, arguments)


def matching_budget(sizes):
    """Raises the budget until we have as few batches as the others, so that a batch has as many real tokens."""
    budget = int(BATCH * np.mean(sizes))
    while len(LengthBatchSampler(sizes, max_tokens=budget)) > len(sizes) / BATCH:
        budget += 8
    return budget


class Transformer(nn.Module):
    """Causal, so that padding at the end of a row needs no mask."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0, batch_first=True), 2)
        self.head, self.mask = nn.Linear(WIDTH, VOCABULARY), nn.Transformer.generate_square_subsequent_mask(LONGEST)

    def forward(self, batch):
        size = batch.shape[1] - 1
        hidden = self.tokens(batch[:, :-1]) + self.places.weight[:size]
        logits = self.head(self.layers(hidden, self.mask[:size, :size], is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), ignore_index=0)


class Training:
    """An epoch that is taken one step at a time, so that a change in the machine's speed meets all contenders."""

    def __init__(self, rows, batches):
        self.model = Transformer()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.batches = iter(DataLoader(rows, batch_sampler=batches, collate_fn=lambda some: pad_sequence(some, True)))
        self.seconds, self.costs = 0.0, []

    def step(self):
        started = time.process_time()
        if (batch := next(self.batches, None)) is not None:
            self.optimizer.zero_grad()
            self.model(batch).backward()
            self.optimizer.step()
            self.costs.append(batch.numel())
        self.seconds += time.process_time() - started


def _lengths():
    sizes = log_normal(SEQUENCES).tolist()
    rows, real, budget = [torch.randint(1, VOCABULARY, (size,)) for size in sizes], sum(sizes), matching_budget(sizes)
    runs = {
        "ours": Training(rows, LengthBatchSampler(sizes, max_tokens=budget)),
        **{name: Training(rows, peer()(sizes)) for name, peer in PEERS.items()},
        "random": Training(rows, BatchSampler(RandomSampler(rows), BATCH, drop_last=False)),
    }
    Transformer()(torch.ones(BATCH, LONGEST, dtype=torch.long)).backward()  # warms up
    for _ in range(SEQUENCES // BATCH):
        for name in np.random.permutation(list(runs)):
            runs[name].step()

    ours, results = runs["ours"], {"lengths: budget": budget}
    for name, run in runs.items():
        results[f"lengths: {name}, real tokens a second"] = real / run.seconds
        if run is not ours:
            results[f"lengths: {name}, our speed / its speed"] = run.seconds / ours.seconds
        results[f"lengths: {name}, real tokens a batch"] = real / len(run.costs)
        results[f"lengths: {name}, padding, %"] = 100 * (1 - real / sum(run.costs))
        results[f"lengths: {name}, tokens in the largest batch"] = max(run.costs)
    return {**results, "lengths: real tokens / our budget, %": 100 * real / len(ours.costs) / budget}


def lengths():
    return in_new_process(_lengths)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _first_batch(name):
    sizes = log_normal(10**7)
    if name == "ours":
        make, given = (lambda sizes: LengthBatchSampler(sizes, max_tokens=8192)), sizes
    else:
        make, given = PEERS[name](), sizes.tolist()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of making the lengths
    before, started = resident("VmRSS"), time.process_time()
    batches = make(given)
    len(batches), next(iter(batches))
    return {
        f"first_batch: {name}, seconds": time.process_time() - started,
        f"first_batch: {name}, more peak memory / the lengths' memory": (resident("VmHWM") - before) / sizes.nbytes,
    }


def first_batch():
    runs = [in_new_process(_first_batch, name) for name in ("ours", *PEERS)]
    return {label: value for run in runs for label, value in run.items()}


def mixing():
    dataset = ConcatDataset(Trivial(billions * 10**9) for billions in (6, 3, 1))
    sampler = MixSampler(dataset, [0.5, 0.3, 0.2])
    loader = DataLoader(dataset, BATCH, sampler=sampler)

    def resume_at(share, path):
        move_checkpoint(path, steps := int(len(dataset) * share) // BATCH)
        trainer, started = Trainer(**QUIET, max_steps=2), time.process_time()
        trainer.fit(Idle(), loader, ckpt_path=path)
        assert trainer.fit_loop.batch_idx == steps
        return time.process_time() - started

    started = time.process_time()
    sum(islice(sampler, 10**6))
    results = {"mixing: microseconds an index": time.process_time() - started}
    with tempfile.TemporaryDirectory() as folder:
        trainer, path = Trainer(**QUIET, max_steps=1), Path(folder, "one.ckpt")
        trainer.fit(Idle(), loader)
        trainer.save_checkpoint(path)
        early, late = resume_at(0.01, path), resume_at(0.9, path)
    return {**results, "mixing: ms to resume at 90% of 10^10": 1000 * late, "mixing: that / at 1%": late / early}
