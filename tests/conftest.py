import gc
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from hypothesis import settings
from pytorch_lightning.strategies import DDPStrategy

from tests.versions import INFERS_ON_GLOO

os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
# A process that has touched CUDA cannot fork ranks, so only those that `cuda/test_on_gpu.py` starts see a GPU.
os.environ.setdefault("TESTS_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
torch.set_num_threads(1)  # a process that has used OpenMP threads cannot fork safely
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each forked rank's collector would walk, and so copy, all that the tests have imported


@pytest.fixture(autouse=True)
def own_folder_and_environment(tmp_path, monkeypatch):
    """Ranks and workers leave their notes in the working directory, and Lightning writes to the environment."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    os.environ["PYTHONPATH"] = os.path.dirname(os.path.dirname(__file__))
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    yield
    for child in multiprocessing.active_children():  # ranks that a time-out left would keep pytest from ending
        child.kill()
        child.join()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def forked_workers():
    """For tests that rest on what a fork inherits. From Python 3.14 on, the default is a fork server."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture(params=["no_grad", pytest.param("inference_mode", marks=INFERS_ON_GLOO)])
def both_grad_modes(request, monkeypatch):
    """Lightning evaluates in inference mode under NCCL, and under any other backend that is not called "gloo"."""
    if request.param == "inference_mode":
        monkeypatch.setattr(DDPStrategy, "_get_process_group_backend", lambda _: "cpu:gloo")
