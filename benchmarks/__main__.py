"""Runs the benchmarks, prints ratios with their spread, and draws a chart."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch

from benchmarks.contenders import contenders, stock
from benchmarks.costs import costs, kept, plumbing
from benchmarks.decoding import imagenet, photos, png
from benchmarks.epochs import epochs
from benchmarks.files import files, losses, many_files
from benchmarks.packing import packing
from benchmarks.ranks import print_costs
from benchmarks.sampling import first_batch, lengths, mixing
from benchmarks.scale import agreement, growth, memory, restart, seek
from benchmarks.workers import advice, tuning
from benchmarks.workloads import WORKLOADS

SCALE = {
    each.__name__: each
    for each in (agreement, memory, growth, seek, restart, costs, kept, plumbing, epochs, mixing, first_batch, lengths)
}
SCALE.update(photos=photos, imagenet=imagenet, png=png, tuning=tuning, advice=advice)
# These run only by name: their peers need another environment, and no network. See `make bench-pretraining`.
PRETRAINING = {each.__name__: each for each in (packing, many_files, files, losses)}
ONCE = ("memory", "losses")


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def race(workload, rivals, rounds):
    """Each round times stock and then every rival, so that a ratio pairs runs that are close in time."""
    workload.dataset()
    ratios = defaultdict(list)
    for _ in range(rounds * workload.repeats):
        baseline = stock(workload)
        for name, run in rivals.items():
            ratios[name].append(baseline / run(workload))
    return ratios


def draw(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    names = list(next(iter(results.values())))
    for number, name in enumerate(names):
        runs = [ratios[name] for ratios in results.values()]
        middle = [median(values) for values in runs]
        errors = [
            [m - min(v) for m, v in zip(middle, runs, strict=True)],
            [max(v) - m for m, v in zip(middle, runs, strict=True)],
        ]
        places = [i + (number - len(names) / 2 + 0.5) * 0.8 / len(names) for i in range(len(runs))]
        axes.bar(places, [m - 1 for m in middle], 0.8 / len(names), bottom=1, yerr=errors, label=name)
    axes.set(
        yscale="log",
        ylabel="stock time / time (higher is faster)",
        xticks=range(len(results)),
        xticklabels=list(results),
    )
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"any of: {', '.join([*WORKLOADS, *SCALE, *PRETRAINING])}, ranks")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--chart", type=Path, default=Path("build/benchmarks.png"))
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - {*WORKLOADS, *SCALE, *PRETRAINING, "ranks"}:
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    torch.set_num_threads(1)
    for name, measure in (SCALE | PRETRAINING).items():  # first, while this process is small and has no peer's threads
        if name in (arguments.only or SCALE):
            runs = [measure() for _ in range(1 if name in ONCE else arguments.rounds)]
            for label in runs[0]:
                print(f"{label}: {spread([run[label] for run in runs])}", flush=True)
    if "ranks" in arguments.only or not arguments.only:
        print_costs()
    rivals, results = contenders(peers=not arguments.no_peers), {}
    for name, workload in WORKLOADS.items():
        if name in arguments.only or not arguments.only:
            results[name] = race(workload, rivals, arguments.rounds)
            print(f"{name}: " + "; ".join(f"{rival} {spread(v)}" for rival, v in results[name].items()), flush=True)
    if results:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
