"""A job that is pre-empted at random moments, from its start-up on, ends with the weights of one that never was."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lightning_data.ranks.polling import poll
from tests.kit import free_port, notes, start_ranks, wait_for, warned
from tests.soak import job

GRACE = 25  # seconds, after which a scheduler would kill the job


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def tree(processes):
    found = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += process.children(recursive=True)
    return found


def is_over(processes):
    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(ended, processes))


def newest_checkpoint():
    return max((path.stat().st_mtime for path in Path("pieces").glob("*.ckpt")), default=0)


class Scheduler:
    ranks = scripts = 2  # the processes that train, and those that run the script
    early = 0.15  # the share of jobs that are stopped while they start


class Torchrun(Scheduler):
    def __init__(self, tag, epochs):
        port = free_port()
        command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command += [f"--master-port={port}", "-m", "tests.soak.job", tag, str(epochs)]
        with open("log", "a") as log:
            environment = {**os.environ, "TESTS_MASTER_PORT": port}
            self.agent = subprocess.Popen([sys.executable, *command], env=environment, stdout=log, stderr=log)
        self.roots = [psutil.Process(self.agent.pid)]

    def preempt(self, chance):
        ranks = self.roots[0].children()
        targets = {"the launcher": self.roots, "one rank": [chance.choice(ranks)], "the tree": tree(self.roots)}
        send(targets[how := chance.choice(list(targets))], signal.SIGTERM)
        return how

    def wait(self):
        return self.agent.wait(600)


class Slurm(Scheduler):
    """As `srun`: SIGUSR1 warns the tasks, and SIGTERM goes to every process of a job that is requeued or pre-empted."""

    def __init__(self, tag, epochs):
        def task():
            own = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "JOB_NAME": "x", "JOB_ID": "7", "NODEID": "0"}
            own.update(PROCID=os.environ["LOCAL_RANK"], LOCALID=os.environ["LOCAL_RANK"])
            os.environ.update({f"SLURM_{name}": value for name, value in own.items()})
            os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"
            job.main(tag, epochs)

        Path("scontrol").write_text("#!/bin/sh\ntouch requeued\n")
        Path("scontrol").chmod(0o755)
        Path("requeued").unlink(missing_ok=True)
        self.tasks = start_ranks(task)
        self.roots = [psutil.Process(each.pid) for each in self.tasks]

    def preempt(self, chance):
        if requeues := chance.random() < 0.5:
            send(self.roots, signal.SIGUSR1)
            assert poll(lambda: Path("requeued").exists() or any(is_over([each]) for each in self.roots), GRACE)
        send(tree(self.roots), signal.SIGTERM)
        return "a requeue" if requeues else "the tree"

    def wait(self):
        return any(code != 0 for code in wait_for(self.tasks, 600))


class Terminal(Scheduler):
    """Starts a job in a process group of its own. Ctrl+C goes to all of it, or to its first process alone."""

    early, scripts = 0, 1

    def __init__(self, tag, epochs):
        def session():
            os.setsid()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self.run(tag, epochs)

        self.first = multiprocessing.get_context("fork").Process(target=session)
        self.first.start()
        self.roots = [psutil.Process(self.first.pid)]

    def run(self, tag, epochs):
        job.main(tag, epochs, self.ranks, "ddp_fork")

    def preempt(self, chance):
        targets = {"Ctrl+C in a notebook": self.roots, "Ctrl+C in a terminal": tree(self.roots)}
        send(targets[how := chance.choice(list(targets))], signal.SIGINT)
        return how

    def wait(self):
        return wait_for([self.first], 600) != [0]


class SixteenRanks(Terminal):
    ranks = 16

    def preempt(self, chance):
        if chance.random() < 0.5:
            return super().preempt(chance)
        send([chance.choice(self.roots[0].children())], signal.SIGTERM)
        return "one rank"


class LongSteps(Terminal):
    """Rank 0 starts the other, and the signal comes while it spends longer in one call than two SIGTERMs are apart."""

    def run(self, tag, epochs):
        os.environ["TESTS_MASTER_PORT"] = free_port()
        os.execv(sys.executable, [sys.executable, "-m", "tests.soak.job", tag, str(epochs)])

    def preempt(self, chance):
        Path("long").touch()
        assert poll(Path("busy").exists, GRACE)
        Path("busy").unlink()
        number = signal.SIGINT if Path("pieces/stopped.ckpt").exists() else signal.SIGTERM
        os.killpg(self.first.pid, number)
        return f"{number.name} to the group"


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("scheduler", "times"), [(Slurm, 40), (Torchrun, 12), (Terminal, 20), (SixteenRanks, 4), (LongSteps, 2)]
)
def test_no_hang_and_the_weights_of_the_unbroken_run(scheduler, times):
    chance, ways = random.Random(0), Counter()
    for number in range(1, int(os.environ.get("PREEMPTIONS", times)) + 1):
        before, started, saved = len(notes("pieces")), len(notes("started")), newest_checkpoint()
        running = scheduler("pieces", 10_000)
        assert poll(lambda: len(notes("started")) >= started + scheduler.scripts, 120)  # noqa: B023
        if trains := chance.random() >= scheduler.early:
            assert poll(lambda: len(notes("pieces")) > before, 120)  # noqa: B023
        time.sleep(chance.uniform(0, 1))
        processes = tree(running.roots)
        ways[running.preempt(chance)] += 1
        hangs = not poll(lambda: is_over(processes), GRACE)  # noqa: B023
        send(processes, signal.SIGKILL)
        running.wait()
        assert not hangs, f"pre-emption {number} hung"
        assert not trains or newest_checkpoint() > saved, f"pre-emption {number} saved nothing"
    epochs = notes("pieces")[-1]["epoch"] + 2
    for tag in ("pieces", "whole"):
        assert not scheduler(tag, epochs).wait()
    steps = [len(notes(tag, stage="train", rank=0)) for tag in ("pieces", "whole")]
    print(f"\n{scheduler.__name__}: {dict(ways)}; {epochs} epochs, {steps[0]} batches for {steps[1]} unbroken")
    assert (
        len({tuple(each["values"]) for each in notes("weights")}) == 1 and len(notes("weights")) == 2 * scheduler.ranks
    )
    assert not warned("This checkpoint")
