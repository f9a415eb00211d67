"""Each way to feed a workload to `fit`. The peers run under Lightning's own Trainer."""

import gc
import logging
import math
import time
import warnings
from importlib.util import find_spec

import pytorch_lightning as pl
import torch
from torch.utils.data import BatchSampler, RandomSampler, default_collate

import lightning_data

warnings.simplefilter("ignore")  # here, so that spawned ranks are quiet too
logging.disable(logging.WARNING)

QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def timed_fit(kind, model, *loaders, **settings):
    gc.collect()  # or one run pays for the garbage of another
    started = time.perf_counter()
    kind(**{**QUIET, **settings}).fit(model, *loaders)
    return time.perf_counter() - started


class Lazy:
    """Starts a pipeline only when it is read, so that Lightning's trial `iter()` costs a peer nothing."""

    def __init__(self, workload, batches):
        self.workload, self.batches = workload, batches

    def __len__(self):
        return math.ceil(len(self.workload.dataset()) / self.workload.batch_size)

    def __iter__(self):
        yield from self.batches(self.workload)


def concurrency(workload):
    return workload.workers * max(workload.threads, 1)


def stock(workload):
    return timed_fit(pl.Trainer, workload.model(), workload.loader())


def ours(workload):
    options = lightning_data.DataOptions(threads=workload.threads)
    return timed_fit(lightning_data.Trainer, workload.model(), workload.loader(), data=options)


def limit(workload):
    batch = default_collate([workload.dataset()[i] for i in range(workload.batch_size)])
    return timed_fit(pl.Trainer, workload.model(), Lazy(workload, lambda _: iter(lambda: batch, None)))


def spdl_batches(workload):
    from spdl.pipeline import PipelineBuilder

    data, threads = workload.dataset(), max(concurrency(workload), 1)
    builder = PipelineBuilder().add_source(BatchSampler(RandomSampler(data), workload.batch_size, False))
    builder = builder.pipe(  # a task for each sample costs more, even where samples wait
        lambda ids: default_collate([data[i] for i in ids]), concurrency=threads, output_order="input"
    )
    pipeline = builder.add_sink(4).build(num_threads=threads + 1)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


def nodes_batches(workload):
    from torchdata import nodes

    data, threads = workload.dataset(), concurrency(workload)
    node = nodes.SamplerWrapper(RandomSampler(data))
    if workload.threads:
        node = nodes.ParallelMapper(node, data.__getitem__, num_workers=threads, method="thread")
        node = nodes.Mapper(nodes.Batcher(node, workload.batch_size, drop_last=False), default_collate)
    else:
        node = nodes.SamplerWrapper(BatchSampler(RandomSampler(data), workload.batch_size, False))
        node = nodes.ParallelMapper(
            node, lambda ids: default_collate([data[i] for i in ids]), num_workers=threads, method="thread"
        )
    yield from nodes.Loader(node)


def grain_batches(workload):
    import grain

    source = grain.MapDataset.source(workload.dataset()).shuffle(seed=0)
    threads = concurrency(workload)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    if workload.threads:
        yield from source.to_iter_dataset(options).batch(workload.batch_size, batch_fn=default_collate)
    else:
        yield from source.batch(workload.batch_size, batch_fn=default_collate).to_iter_dataset(options)


def peer(batches):
    return lambda workload: timed_fit(pl.Trainer, workload.model(), Lazy(workload, batches))


PEERS = {
    "SPDL": ("spdl", spdl_batches),
    "torchdata.nodes": ("torchdata", nodes_batches),
    "Grain": ("grain", grain_batches),
}


def contenders(peers):
    installed = {name: peer(batches) for name, (package, batches) in PEERS.items() if peers and find_spec(package)}
    torch.manual_seed(0)
    return {"ours": ours, "limit": limit, **installed}
