"""Draws small training programs from a seed. Each is plain data, and valid on stock Lightning."""

import random
from dataclasses import dataclass, field, replace

from tests.differential.arguments import HALF, draw_flags

SHUFFLES = ("shuffle", "generator", "weighted")
STREAMS = ("stream", "sized stream")
FIXED = ("sequential", "sequential", "sampler", "batch sampler", *STREAMS)


@dataclass(frozen=True)
class Loader:
    kind: str
    size: int
    drop_last: bool = False
    workers: int = 0
    persistent: bool = False
    set_epoch: bool = False  # whether its dataset has that method

    @property
    def sized(self):
        return self.kind != "stream"


@dataclass
class Program:
    seed: int
    comparison: str  # "stock", "ranks" or "resume"
    ranks: int
    batch: int  # over all ranks
    source: str
    train: list[Loader]
    val: list[Loader]
    held_out: list[Loader] = field(default_factory=list)  # for `test` and `predict`
    train_as: str = "one"  # or "list", "dict", or a CombinedLoader's mode
    val_as: str = "one"
    flags: dict = field(default_factory=dict)
    calls: list[str] = field(default_factory=list)  # the Trainer's methods that run after `fit`
    callbacks: list[str] = field(default_factory=list)
    scheduler: str | None = None
    logs: list[dict] = field(default_factory=list)
    habits: list[str] = field(default_factory=list)
    compute_every: int = 0  # validation steps between calls of `metric.compute()`, or 0 for no such call

    @property
    def splits(self):
        """Whether each rank reads a share of the data, and not all of it."""
        return self.flags.get("use_distributed_sampler", True)

    @property
    def stops_early(self):
        """Whether the run may end before `max_epochs`."""
        return self.flags.get("max_steps", -1) >= 0 or self.flags.get("max_time") or "stop early" in self.callbacks

    def reshuffles(self, loader):
        """Whether this training loader may be cycled with a sampler that stock would not shuffle again."""
        return "sampler" in loader.kind and self.train_as in ("list", "dict", "max_size_cycle")

    def __str__(self):
        lines = []
        for name, value in vars(self).items():
            rows = value if name in ("train", "val", "held_out", "logs", "habits") else [value]
            lines += [f"{'' if n else name:15}{row}" for n, row in enumerate(rows)]
        return "\n".join(lines)


class Dice(random.Random):
    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def some(self, probability, allowed):
        """Each allowed key, with this probability."""
        return [name for name, valid in allowed.items() if self.chance(probability) and valid]


def draw(seed, comparison):
    dice = Dice(f"{comparison} {seed}")
    ranks = dice.choice({"stock": [1], "ranks": [2, 2, 2, 3], "resume": [1] * 7 + [2]}[comparison])
    batch = ranks * dice.pick(1, 2) if ranks > 1 else dice.pick(2, 3, 4)
    p = Program(seed, comparison, ranks, batch, dice.pick("passed", "hooks", "datamodule"), [], [])
    p.train = [draw_loader(dice, p, training=True) for _ in range(dice.pick(1, 1, 2))]
    p.val = [draw_loader(dice, p, training=False) for _ in range(dice.pick(0, 1, 1, 1, 2))]
    p.held_out = [draw_loader(dice, p, training=False) for _ in range(dice.pick(1, 1, 2))]
    if len(p.train) > 1:
        p.train_as = dice.pick("list", "dict", "min_size", "max_size_cycle", "max_size")
        if comparison == "stock" and p.train_as == "min_size" and [each.kind for each in p.train].count("stream") == 1:
            p.train_as = "max_size"  # stock misses the end of an epoch before its length, as docs/migration.md says
    if len(p.val) > 1:
        padded = ["min_size", "max_size_cycle"] if ranks == 1 else []  # several ranks evaluate these inexactly
        p.val_as = dice.pick("list", "dict", "sequential", "max_size", *padded)
        if ranks > 1 and p.val_as == "max_size" and any(loader.kind in STREAMS for loader in p.val):
            p.val_as = "sequential"  # and this too
        if p.comparison == "stock" and p.val_as == "max_size_cycle" and any("sampler" in each.kind for each in p.val):
            p.val_as = "min_size"  # stock does not reshuffle a cycled sampler, as docs/migration.md says
    p.flags = draw_flags(dice, p)
    p.calls = draw_calls(dice, p)
    p.callbacks = draw_callbacks(dice, p)
    p.scheduler = dice.pick(None, "step", "epoch", "plateau" if p.val else None)
    for reduce_fx in dice.sample(["mean", "sum", "max"], dice.randint(0, 3)):
        on_step, on_epoch = dice.pick((True, False), (False, True), (True, True))
        p.logs.append({"reduce_fx": reduce_fx, "on_step": on_step, "on_epoch": on_epoch, "sync_dist": dice.chance(0.6)})
    p.habits = draw_habits(dice, p)
    pads = ranks > 1 and p.val_as == "max_size"  # if its step communicates
    if p.val and not pads and can_average(p):  # the last step is the one that some ranks may lack
        p.compute_every = dice.pick(0, 0, 3, -(-p.val[0].size // batch))
    return p


def draw_loader(dice, p, training):
    kind = dice.choice(FIXED + SHUFFLES + ("shuffle", "generator") if training else FIXED)
    loader = Loader(kind, max(12, 3 * p.batch) + dice.randrange(7), training and dice.chance(0.3))
    if dice.chance(0.08):
        # The batches of a stream depend on how many workers of how many ranks read it.
        loader = replace(loader, workers=1 if kind in STREAMS else dice.pick(1, 2), persistent=dice.chance(0.5))
    if training and (kind in STREAMS or dice.chance(0.5)):  # a stream's epoch ends when the first rank runs out
        loader = replace(loader, size=loader.size - loader.size % p.ranks)
    # Persistent workers learn the epoch through shared memory, which forked ranks would share too.
    if training and kind not in STREAMS and not (loader.persistent and p.ranks > 1):
        loader = replace(loader, set_epoch=dice.chance(0.3))
    return loader


def sized(loaders):
    return all(loader.sized for loader in loaders)


def can_average(p):
    """In half precision a `MeanMetric` rounds by rank, and on stock too rounds otherwise in a run's first step."""
    return p.comparison == "stock" or p.flags.get("precision") not in HALF


def draw_calls(dice, p):
    """A limit of `test` or `predict` always comes with its call."""
    calls = dice.some(0.5 if p.flags.get("fast_dev_run") else 0.1, {"validate": p.val, "test": True, "predict": True})
    return calls + [call for call in ("test", "predict") if f"limit_{call}_batches" in p.flags and call not in calls]


def draw_callbacks(dice, p):
    # Weight averaging counts from the last epoch. The one it adds applies old gradients, which no checkpoint holds.
    unfit = (-1, None, 1) if p.comparison == "resume" else (-1, None)
    allowed = {
        "stop early": bool(p.val),
        "average weights": sized(p.train) and p.flags["max_epochs"] not in unfit,
        "schedule accumulation": "accumulate_grad_batches" not in p.flags,
        "monitor lr": "logger" not in p.flags,
    }
    saves = {"save steps": True, "save epochs": True, "save validations": bool(p.val)}
    if p.comparison == "resume":
        return dice.some(0.2, allowed) + [name for name, valid in saves.items() if valid]
    return dice.some(0.2, allowed if p.flags.get("barebones") else allowed | saves)


def draw_habits(dice, p):
    first, kinds = p.train[0], {loader.kind for loader in p.train}
    hooks, reloads = p.source != "passed", p.flags.get("reload_dataloaders_every_n_epochs", 0)
    plain = first.kind not in STREAMS and not first.set_epoch and not first.persistent
    numbered = any(loader.set_epoch or "sampler" in loader.kind for loader in p.train)
    swappable = not hooks and p.train_as.startswith("m") and plain and first.kind in ("sequential", "shuffle")
    common = {
        "changes its own loader": hooks and first.kind not in STREAMS,
        "peeks when fit starts": hooks,
        "peeks when an epoch starts": hooks and "generator" not in kinds,
        "plans by len": hooks and sized(p.train),
        "plans by estimated_stepping_batches": True,
        "fits again": p.comparison == "stock",
        "fills a buffer": plain,
        "keeps outputs": True,
    }
    frequent = {
        "sets epochs": numbered,
        "reseeds when an epoch starts": "generator" in kinds,
        # Stock makes an extra iterator for a reload, which draws from the generator in those epochs alone.
        "reseeds when an epoch ends": "generator" in kinds and reloads != 2,
        "swaps a member": swappable and p.comparison != "ranks",  # stock does not split the new one
        "tensor metric": can_average(p),
        "list metric": True,
    }
    habits = dice.some(0.2, common) + dice.some(0.4, frequent)
    # A list of outputs can make a resumed run skip an epoch's end, so nothing that lasts may happen there.
    lasting = "stop early" in p.callbacks or p.scheduler == "plateau" or "reseeds when an epoch ends" in habits
    return [habit for habit in habits if not (habit == "keeps outputs" and p.comparison == "resume" and lasting)]
