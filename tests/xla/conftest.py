"""Stand-ins for the two things that torch_xla cannot do on a CPU: find a TPU, and communicate between replicas.

XLA's launcher forks, so the ranks inherit them. All else is real, down to the `rendezvous`, `mesh_reduce`,
`collective_broadcast` and `reduce_gradients` that are built on the two collectives replaced here.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

OFFLINE = {"TPU_SKIP_MDS_QUERY": "1", "PJRT_DEVICE": "CPU", "TPU_ACCELERATOR_TYPE": "v4-8", "CPU_NUM_DEVICES": "2"}
if any(os.environ.get(name) != value for name, value in OFFLINE.items()):
    raise pytest.UsageError("Run these tests with `make test-xla`, which keeps torch_xla off the network.")

import torch  # noqa: E402
import torch_xla.core.xla_model as xm  # noqa: E402
import torch_xla.runtime as xr  # noqa: E402
from lightning_fabric.accelerators.xla import XLAAccelerator  # noqa: E402

DEVICES = 2
PATIENCE = float(os.environ.get("XLA_TEST_PATIENCE", 60))  # seconds for one test


class Collectives:
    """Between the threads of one process. Like the real ones, they need equal shapes on all ranks."""

    def __init__(self):
        self.barrier = threading.Barrier(DEVICES, timeout=PATIENCE / 3)
        self.slots = [None] * DEVICES

    def exchange(self, kind, tensor):
        self.slots[xr.global_ordinal()] = kind, tensor.detach().cpu()
        self.barrier.wait()
        calls = list(self.slots)
        self.barrier.wait()
        forms = [(kind, value.shape, value.dtype) for kind, value in calls]
        assert len(set(forms)) == 1, f"The ranks are in different collectives: {forms}"
        return [value for _, value in calls]

    def all_gather(self, value, dim=0, **_):
        return torch.cat(self.exchange("gather", value), dim).to(value.device)

    def all_reduce(self, reduce_type, inputs, scale=1.0, **_):
        assert reduce_type == xm.REDUCE_SUM
        if torch.is_tensor(inputs):
            return (sum(self.exchange("sum", inputs)) * scale).to(inputs.device, inputs.dtype)
        with torch.no_grad():
            return [tensor.copy_(self.all_reduce(reduce_type, tensor, scale)) for tensor in inputs]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    collectives = Collectives()
    monkeypatch.setattr(xm, "all_gather", collectives.all_gather)
    monkeypatch.setattr(xm, "all_reduce", collectives.all_reduce)
    monkeypatch.setattr(XLAAccelerator, "auto_device_count", staticmethod(lambda: DEVICES))
    monkeypatch.setattr(XLAAccelerator, "is_available", staticmethod(lambda: True))


@pytest.fixture(autouse=True)
def watchdog():
    """Shows where hung ranks are, and ends them. pytest's time-out cannot: the launcher waits for them."""

    def end_ranks():
        children = psutil.Process().children(recursive=True)
        for number in (signal.SIGUSR2, signal.SIGKILL):
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)
                time.sleep(0.2)  # one stack at a time

    faulthandler.register(signal.SIGUSR2, sys.__stderr__)
    timer = threading.Timer(PATIENCE, end_ranks)
    timer.start()
    yield
    timer.cancel()
    faulthandler.unregister(signal.SIGUSR2)
