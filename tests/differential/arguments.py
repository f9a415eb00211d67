"""Draws the Trainer's arguments for a program, in each form that Lightning takes."""

import math
import random
from datetime import timedelta

import pytorch_lightning as pl

from tests.versions import at_least

DECK = 36  # among this many consecutive seeds, each entry of `VALUES` comes up once

# A program's clock shows one minute for each optimizer step.
TIMES = ["00:00:02:00", timedelta(minutes=3), {"minutes": 5}]
ALWAYS, NEVER = timedelta(0), {"days": 1}
LIMITS = [0, 1, 2, 0.34, 1.0, None]
NEW_PROFILER = "a SimpleProfiler"  # stands for an object, since a program is plain data
# Under the schedule of `profiler="pytorch"`, Lightning's ranges span torch's cycles, which can crash torch later.
TORCH_PROFILER = "a PyTorchProfiler"
HALF = ["16-true", "bf16-true"]

# A value that is listed twice is drawn twice as often. The order matters: `fits` looks at the arguments above.
VALUES = {
    "barebones": [True, False],
    "fast_dev_run": [True, 2, False],
    "overfit_batches": [0, 0.0, 1, 2, 0.34, 1.0],
    "limit_train_batches": [0, 1.0, None] + [3, 4, 0.75] * 3,
    "limit_val_batches": [*LIMITS, 0.0, 1, 2, 0.5],
    "limit_test_batches": LIMITS,
    "limit_predict_batches": LIMITS,
    "check_val_every_n_epoch": [1] + [2, None] * 6,
    "val_check_interval": [1.0, None]
    + [1, 2, 5, 0.5] * 3
    + ([*TIMES * 2, ALWAYS, NEVER] if at_least(pl, "2.6") else []),
    "num_sanity_val_steps": [0] + [1, 2, -1, None] * 3,
    "max_steps": [0, -1] + [4, 7, 10] * 4,
    "max_time": [None] + TIMES * 2,
    "max_epochs": [0, 1] + [-1, None] * 4,
    "min_epochs": [None] + [1, 2] * 4,
    "min_steps": [None] + [3, 6] * 4,
    "accumulate_grad_batches": [1] + [2, 3] * 5,
    "reload_dataloaders_every_n_epochs": [0] + [1, 2] * 5,
    "use_distributed_sampler": [True] + [False] * 5,
    "inference_mode": [True] + [False] * 5,
    "precision": [None, "32-true", "64-true", *HALF, "bf16-mixed", "16-mixed", 64, "bf16"],
    "deterministic": [True, False, "warn", None],
    "log_every_n_steps": [0, None],
    "logger": [False, False],
    "enable_progress_bar": [True, True, False, None],
    "profiler": [None, "simple", "advanced", TORCH_PROFILER, NEW_PROFILER],
}

# These follow from the rest of a program: its ranks, its callbacks, and the recorders of its trace.
FROM_THE_PROGRAM = {"devices", "strategy", "callbacks", "enable_checkpointing", "plugins"}

# These need hardware or several launchers, and have tests of their own.
TESTED_ELSEWHERE = {"accelerator", "num_nodes"}

NOT_ABOUT_DATA = {
    "benchmark",
    "default_root_dir",
    "detect_anomaly",
    "enable_autolog_hparams",
    "enable_model_summary",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "model_registry",
    "sync_batchnorm",
}


def build(value):
    """Turns a drawn value into what the Trainer takes."""
    if value == TORCH_PROFILER:
        return pl.profilers.PyTorchProfiler(schedule=None, record_module_names=False, export_to_chrome=False)
    return pl.profilers.SimpleProfiler() if value == NEW_PROFILER else value


def is_time(value):
    return isinstance(value, str | timedelta | dict)


def is_fraction(value):
    return isinstance(value, float) and 0 < value < 1


def deal(p, name):
    """Returns this seed's value of an argument in a list, which is empty if the program leaves the argument out."""
    deck = [[value] for value in VALUES[name]] + [[]] * (DECK - len(VALUES[name]))
    random.Random(f"{p.comparison} {name} {p.seed // DECK}").shuffle(deck)
    return deck[p.seed % DECK]


def draw_flags(dice, p):
    flags = {"max_epochs": dice.pick(2, 3, 3), "log_every_n_steps": dice.pick(1, 2, 3)}
    for name in VALUES:
        for value in deal(p, name):
            if fits(p, flags, name, value):
                flags[name] = value
    if flags.get("barebones"):
        flags.update(logger=False, log_every_n_steps=0)
    return flags


def fits(p, flags, name, value):
    """Whether stock Lightning takes this value beside the earlier ones, and the comparison has a right answer."""
    answers = {"stock": same_as_stock, "ranks": same_on_ranks, "resume": same_after_resume}[p.comparison]
    return stock_accepts(p, flags, name, value) and answers(p, flags, name, value)


def limited_training(p, name):
    """The training loaders whose batches this argument counts."""
    return p.train if name in ("limit_train_batches", "val_check_interval", "overfit_batches", "fast_dev_run") else []


def limited_evaluation(p, name):
    """The other loaders whose batches this argument counts."""
    return {
        "limit_val_batches": p.val,
        "limit_test_batches": p.held_out,
        "limit_predict_batches": p.held_out,
        "overfit_batches": p.val,
        "fast_dev_run": p.val + p.held_out,
    }.get(name, [])


def stock_accepts(p, flags, name, value):
    limited = limited_training(p, name) + limited_evaluation(p, name)
    if is_fraction(value) and not all(loader.sized for loader in limited):
        return False
    if flags.get("barebones") and name in ("fast_dev_run", "num_sanity_val_steps", "enable_progress_bar", "profiler"):
        return not value
    if name == "val_check_interval" and is_time(value):
        return True
    if name == "val_check_interval" and flags.get("check_val_every_n_epoch", 1) is None:
        return not isinstance(value, float)  # batches are then counted across epochs
    if name == "val_check_interval" and isinstance(value, int):  # an epoch must have that many batches
        return value <= (1 if flags.get("overfit_batches") else 2)
    if name == "profiler" and value == TORCH_PROFILER:  # it crashes in a call that takes no step
        return all(flags.get(limit) != 0 for limit in VALUES if limit.startswith(("limit_", "max_")))
    if name == "max_epochs" and value in (-1, None):  # something else must end the run
        return flags.get("max_steps", -1) >= 0 or flags.get("max_time") is not None
    return True


def same_as_stock(p, flags, name, value):
    if name == "overfit_batches" and value:  # stock replaces any sampler, as docs/migration.md says
        return not any("sampler" in loader.kind or loader.kind == "weighted" for loader in p.train + p.val)
    return True


def same_on_ranks(p, flags, name, value):
    # Ranks even out an evaluation's last two steps, so only the earlier ones hold the same samples as on one device.
    for loader in limited_evaluation(p, name):
        steps = math.ceil(loader.size / p.batch)
        taken = int(value * steps) if isinstance(value, float) else value
        if taken == steps - 1:
            return False
    return True


def same_after_resume(p, flags, name, value):
    if name in ("barebones", "fast_dev_run"):  # these save no checkpoint
        return not value
    if name in ("limit_train_batches", "max_steps", "max_epochs"):  # nor does a run without a step
        return value != 0
    if name == "val_check_interval" and is_time(value):  # as on stock, a resumed run starts this clock again
        return value in (ALWAYS, NEVER)
    return True
