"""A dataset's state is read by other versions of torch and NumPy than those that saved it."""

import io
import pickle
import re
import zipfile
from fractions import Fraction

import numpy as np
import pytest
import torch

from lightning_data.checkpoint.plain_data import load_plain


def saved(state, core=b"core"):
    torch.save(state, file := io.BytesIO())
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"numpy\._?core\.", b"numpy.%s." % core, old.read(name)))
    return result.getvalue()


@pytest.mark.parametrize("core", [b"core", b"_core"], ids=["NumPy 1", "NumPy 2"])
def test_arrays_and_builtins_are_plain(core):
    rest = {"at": np.int64(3), "seen": {1, 2}, "token": b"\xff", "buffer": bytearray(b"a")}
    state = load_plain(saved({"order": np.arange(3), **rest}, core))
    assert state.pop("order").tolist() == [0, 1, 2] and state == rest


def test_other_objects_are_refused_and_what_the_user_allowed_stays():
    torch.serialization.add_safe_globals([range])
    allowed = set(torch.serialization.get_safe_globals())
    with pytest.raises(pickle.UnpicklingError):
        load_plain(saved(Fraction(1, 2)))
    assert set(torch.serialization.get_safe_globals()) == allowed
