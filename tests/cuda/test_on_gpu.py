"""Runs `cases.py` where there is a GPU, with the CUDA feed off and on."""

import os
from functools import cache

import pytest
import torch

from tests.cuda.cases import CASES
from tests.kit import python


def with_gpus(**more):
    """The other tests hide them."""
    environment = {**os.environ, "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **more}
    environment["CUDA_VISIBLE_DEVICES"] = environment["TESTS_VISIBLE_DEVICES"]
    return environment


@cache
def has_gpu():
    asks = "import torch; print(torch.cuda.is_available())"
    return torch.version.cuda is not None and "True" in python("-c", asks, env=with_gpus())


@pytest.mark.timeout(300)
@pytest.mark.parametrize("feed", ["off", "on"])
@pytest.mark.parametrize("case", CASES)
def test_case(case, feed):
    if not has_gpu():
        pytest.skip("needs a CUDA GPU")
    python("-m", "tests.cuda.cases", case, env=with_gpus(CUDA_FEED=feed), timeout=280)
