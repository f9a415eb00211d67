"""A job that is pre-empted at random moments, from its start-up on, ends with the weights of one that never was."""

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

TIMES = int(os.environ.get("PREEMPTIONS", 50))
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


class Torchrun:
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


class Slurm:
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


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("scheduler", [Slurm, Torchrun])
def test_no_hang_and_the_weights_of_the_unbroken_run(scheduler):
    chance, ways = random.Random(0), Counter()
    for number in range(1, TIMES + 1):
        running, before = scheduler("pieces", 10_000), len(notes("pieces"))
        assert poll(lambda: len(notes("started")) == 2 * number, 120)  # noqa: B023
        if chance.random() < 0.85:
            assert poll(lambda: len(notes("pieces")) > before, 120)  # noqa: B023
        time.sleep(chance.uniform(0, 1))
        processes = tree(running.roots)
        ways[running.preempt(chance)] += 1
        hangs = not poll(lambda: is_over(processes), GRACE)  # noqa: B023
        send(processes, signal.SIGKILL)
        running.wait()
        assert not hangs, f"pre-emption {number} hung"
    epochs = notes("pieces")[-1]["epoch"] + 2
    for tag in ("pieces", "whole"):
        assert not scheduler(tag, epochs).wait()
    steps = [len(notes(tag, stage="train", rank=0)) for tag in ("pieces", "whole")]
    print(f"\n{scheduler.__name__}: {dict(ways)}; {epochs} epochs, {steps[0]} batches for {steps[1]} unbroken")
    assert len({tuple(each["values"]) for each in notes("weights")}) == 1 and len(notes("weights")) == 4
    assert not warned("This checkpoint")
