"""Counts what the ranks' agreement costs on real ranks, laid out as nodes on loopback, and computes it for more.

It times nothing. Only our own traffic counts, not that of the strategy's process group.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import tempfile
import threading
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend that sends nothing
from torch.utils.data import DataLoader, IterableDataset

import lightning_data
from lightning_data.ranks import alarm, distributed, store_exchange
from lightning_data.ranks.gloo_link import GlooLink
from lightning_data.ranks.local_link import LocalLink
from lightning_data.ranks.topology import children_of, parent_of

PHASES = ("set-up", "step", "comparing step", "validation", "checkpoint", "end of fit", "next set-up")
HOP = 50e-6  # seconds, also for each operation of the store, which serves one at a time
BANDWIDTH = 1e9  # bytes a second


@dataclass(frozen=True)
class Layout:
    nodes: int
    per_node: int

    @property
    def ranks(self):
        return self.nodes * self.per_node

    @property
    def depth(self):
        """The number of links between rank 0 and the rank that is furthest from it."""
        hub, depth = self.nodes - 1, int(self.per_node > 1)
        while hub:
            hub, depth = parent_of(hub), depth + 1
        return depth


class Meter:
    """Counts one rank's traffic by phase. Each message carries the length of the longest chain that led to it."""

    def __init__(self):
        self.phases = defaultdict(Counter)
        self.begin(None)
        for link in (LocalLink, GlooLink):
            link.send, link.receive = self._sending(link.send), self._receiving(link.receive)
        for name in ("set", "get", "add", "check", "compare_set", "append", "delete_key"):
            setattr(dist.Store, name, self._asking(name, getattr(dist.Store, name)))
        for module in (alarm, distributed, store_exchange):
            module.poll = self._counting("waits", module.poll)
        distributed.DistributedRanks.__init__ = self._opening(distributed.DistributedRanks.__init__)

    def begin(self, phase):
        self.counts, self._asked, self._link_bytes = self.phases[phase], set(), Counter()

    def _counting(self, what, function):
        def counted(*args, **kwargs):
            self.counts[what] += 1
            return function(*args, **kwargs)

        return counted

    def _opening(self, connect):
        def counted(*args):
            before = open_sockets()
            connect(*args)
            self.counts["new sockets"] += open_sockets() - before

        return counted

    def _passed(self, link, data):
        self._link_bytes[link] += len(data)
        self.counts["link bytes"] = max(self._link_bytes.values())

    def _sending(self, send):
        def counted(link, data):
            self._passed(link, data)
            send(link, (self.counts["hops"] + 1).to_bytes(4, "little") + data)

        return counted

    def _receiving(self, receive):
        def counted(link):
            data = receive(link)
            self.counts["hops"] = max(self.counts["hops"], int.from_bytes(data[:4], "little"))
            self._passed(link, data[4:])
            return data[4:]

        return counted

    def _asking(self, name, method):
        """A question that is asked again while waiting counts once, and the watching threads' not at all."""

        def counted(store, *args):
            result = method(store, *args)
            question = repr(args) if name == "check" or args[1:] == (0,) else None
            if threading.current_thread() is threading.main_thread() and question not in self._asked:
                self._asked.update([question] if question else [])
                self.counts["store operations"] += 1
                self.counts["store bytes"] += sum(len(x) for x in (*args, result) if isinstance(x, str | bytes))
            return result

        return counted


def open_sockets():
    return sum("socket:" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())


class Unconnected(pl.strategies.DDPStrategy):
    """Sends no gradients, and broadcasts through the store. So 64 ranks need no full mesh of sockets."""

    def __init__(self, write, read):
        super().__init__()
        self.write, self.read, self.broadcasts = write, read, 0

    def configure_ddp(self):
        pass

    def broadcast(self, obj, src=0):
        self.broadcasts += 1
        if self.global_rank == src:
            self.write(f"broadcast/{self.broadcasts}", pickle.dumps(obj))
        return pickle.loads(self.read(f"broadcast/{self.broadcasts}"))


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(10**9))


class Job(pl.LightningModule):
    def __init__(self, meter, folder):
        super().__init__()
        self.meter, self.folder, self.weight = meter, folder, torch.nn.Parameter(torch.zeros(()))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx:  # the ranks compare their streams at the 2nd, 4th, 8th, 16th and every 32nd batch
            self.meter.begin({1: "step", 2: "comparing step"}.get(batch_idx))

    def training_step(self, batch):
        return (self.weight - torch.rand(self.global_rank + 1).sum()).square()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 3:
            self.meter.begin("checkpoint")
            self.trainer.save_checkpoint(Path(self.folder, "last.ckpt"))
            self.meter.begin("validation")

    def validation_step(self, batch):
        self.log("mean", batch.float().mean())

    def on_train_epoch_end(self):
        self.meter.begin("end of fit")

    def on_test_start(self):
        self.meter.begin(None)

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def serve_store(ports, over):
    """Runs in a process of its own, as under torchrun. One with the server's thread could not safely fork."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ports.put(server.port)
    over.wait()


def run_rank(layout, rank, port, folder, results, over):
    node, local = divmod(rank, layout.per_node)
    os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("fake", store=store, rank=rank, world_size=layout.ranks)
    strategy = Unconnected(partial(dist.Store.set, store), partial(dist.Store.get, store))
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    pl.seed_everything(0, verbose=False)
    meter = Meter()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    shape = {"accelerator": "cpu", "strategy": strategy, "devices": layout.per_node, "num_nodes": layout.nodes}
    trainer = lightning_data.Trainer(**quiet, **shape, max_epochs=1, limit_train_batches=4, num_sanity_val_steps=0)
    job, held_out = Job(meter, folder), DataLoader(range(8 * layout.ranks + 1), 2)
    meter.begin("set-up")
    trainer.fit(job, DataLoader(lightning_data.shard(Numbers())), held_out)
    meter.begin("next set-up")
    trainer.test(job, held_out, verbose=False)
    results.put(dict(meter.phases))
    over.wait()


def count(layout):
    """Returns each phase's counts: those of the store summed over the ranks, and the others of the busiest rank."""
    context = multiprocessing.get_context("fork")
    results, over = context.Queue(), context.Event()
    processes = [context.Process(target=serve_store, args=(results, over))]
    with tempfile.TemporaryDirectory() as folder:
        try:
            processes[0].start()
            port = results.get(timeout=30)
            for rank in range(layout.ranks):
                processes.append(context.Process(target=run_rank, args=(layout, rank, port, folder, results, over)))
                processes[-1].start()
            by_rank = [results.get(timeout=30 + 5 * layout.ranks) for _ in range(layout.ranks)]
            over.set()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()
        size = Path(folder, "last.ckpt").stat().st_size
    phases = {phase: Counter() for phase in PHASES}
    for phase, counts in phases.items():
        for name in {name for each in by_rank for name in each[phase]}:
            counts[name] = (sum if name.startswith("store") else max)(each[phase][name] for each in by_rank)
    phases["checkpoint"]["file bytes"] = size
    return phases


def compute(counted, layout):
    """Extends the counts of two layouts. Hops go with the tree's depth, and operations and bytes with the ranks."""
    (small, few), (large, many) = counted
    phases = {phase: Counter() for phase in PHASES}
    for phase, counts in phases.items():
        counts["hops"], counts["waits"] = many[phase]["hops"] * layout.depth // large.depth, many[phase]["waits"]
        for name in ("store operations", "store bytes", "link bytes", "file bytes"):
            slope = max(many[phase][name] - few[phase][name], 0) / (large.ranks - small.ranks)
            counts[name] = round(many[phase][name] + slope * (layout.ranks - large.ranks))
    # A hub has the store's connection, one to each local rank, and two sockets for each link through gloo.
    phases["set-up"]["new sockets"] = layout.per_node + 2 * (1 + len(children_of(1, layout.nodes)))
    return phases


def seconds(counts, layout):
    """Assumes the worst: each wait ends a whole pause late, and each hub on the way sends all its copies first."""
    copies = (layout.depth - 1) * len(children_of(0, layout.nodes)) + layout.per_node - 1
    sent = counts["link bytes"] * (layout.depth + copies) + counts["store bytes"]
    pauses = counts["waits"] * layout.ranks / 20_000
    return (counts["hops"] + counts["store operations"]) * HOP + sent / BANDWIDTH + pauses


def show(title, phases, layout=None):
    print(f"ranks: {title}")
    for phase, counts in phases.items():
        text = ", ".join(f"{value:,} {name}" for name, value in sorted(counts.items()) if value)
        print(f"  {phase}: {text}" + (f"; {1000 * seconds(counts, layout):,.1f} ms" if layout else ""), flush=True)


def print_costs():
    gc.freeze()  # or each forked rank's collector would walk, and so copy, all that has been imported
    counted = []
    for layout in (Layout(2, 1), Layout(2, 2), Layout(22, 1), Layout(2, 8), Layout(8, 8)):
        counted.append((layout, count(layout)))
        show(f"{layout.ranks} on {layout.nodes} nodes, counted", counted[-1][1])
    for layout in (Layout(128, 8), Layout(1024, 8)):
        show(f"{layout.ranks:,} on {layout.nodes:,} nodes, computed", compute(counted[-2:], layout), layout)
