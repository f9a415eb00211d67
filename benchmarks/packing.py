"""`pack` beside trl's `pack_dataset` and Grain's packers, and alone on 10^7 documents.

Each peer has its default settings, and is compared with `pack` on the input that the peer takes: a Hugging Face
dataset for trl and a list of arrays for Grain. All times are the CPU time of one process.
"""

import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks.sampling import in_new_process, resident
from lightning_data import pack

LENGTH, DOCUMENTS = 2048, 20_000
BINS = 128  # Grain has no default. It fills more with more, and is slower


def log_normal(size):
    """Their mean is about a fifth of a row."""
    return np.random.default_rng(0).lognormal(np.log(300), 0.8, size).clip(1, LENGTH).astype(np.int64)


def trl_race(arrays, split):
    """Returns for `pack` and each peer a function that packs. Imports and building the input are not timed."""
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_dict({"input_ids": arrays})
    peer = "trl wrapped" if split else "trl bfd"
    return lambda: pack(table, LENGTH, split=split), {peer: lambda: pack_dataset(table, LENGTH, peer.split()[1])}


def grain_race(arrays, split):
    import grain

    documents = [{"input_ids": tokens} for tokens in arrays]
    source, shape = grain.MapDataset.source(documents), {"length_struct": {"input_ids": LENGTH}}
    stream = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packers, bins = grain.experimental, {**shape, "num_packing_bins": BINS}
    cutting = {"Grain concat-then-split": lambda: packers.ConcatThenSplitIterDataset(stream, **shape)}
    whole = {
        "Grain first fit": lambda: packers.FirstFitPackIterDataset(stream, **bins),
        "Grain best fit": lambda: packers.BestFitPackIterDataset(stream, **bins),
    }
    return lambda: pack(documents, LENGTH, split=split), cutting if split else whole


RACES = [race for race, package in ((trl_race, "trl"), (grain_race, "grain")) if find_spec(package)]


def run(make):
    """Returns the seconds until the first row and until all rows were tensors, and the number of rows."""
    started = time.process_time()
    tensors = (torch.as_tensor(row["input_ids"]) for row in make())
    next(tensors)
    first = time.process_time() - started
    rows = 1 + sum(1 for _ in tensors)
    return first, time.process_time() - started, rows


def _packing():
    sizes, results = log_normal(DOCUMENTS), {}
    tokens = np.random.default_rng(0).integers(1, 50_000, sizes.sum(), np.int32)
    arrays = np.split(tokens, sizes.cumsum()[:-1])
    for split in (True, False):
        name = f"packing: split={split}"
        results[f"{name}, ours, fill, %"] = 100 * len(tokens) / LENGTH / len(pack(arrays, LENGTH, split=split))
        for race in RACES:
            ours, peers = race(arrays, split)
            for peer, make in peers.items():
                (our_first, our_all, _), (first, seconds, rows) = run(ours), run(make)
                results[f"{name}, {peer}, fill, %"] = 100 * len(tokens) / LENGTH / rows
                results[f"{name}, {peer}, its time / ours, to the first row"] = first / our_first
                results[f"{name}, {peer}, its time / ours, for all rows"] = seconds / our_all
    return results


def _planning(split):
    sizes = log_normal(10**7)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of making the lengths
    before, started = resident("VmRSS"), time.process_time()
    pack(range(len(sizes)), LENGTH, lengths=sizes, split=split)
    name = f"packing: split={split}, 10^7 lengths"
    return {
        f"{name}, seconds": time.process_time() - started,
        f"{name}, more peak memory / the lengths' memory": (resident("VmHWM") - before) / sizes.nbytes,
    }


def packing():
    return {**in_new_process(_packing), **in_new_process(_planning, True), **in_new_process(_planning, False)}
