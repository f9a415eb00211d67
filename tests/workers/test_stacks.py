"""A worker that is stuck shows where."""

import ctypes
import threading
import warnings

import pytest
from torch.utils.data import DataLoader

from lightning_data import DataConnector, DataOptions
from lightning_data.report import long_waits
from tests.kit import Ids, Stream

pytestmark = pytest.mark.usefixtures("forked_workers")


def query_the_frame():
    (lock := threading.Lock()).acquire()
    lock.acquire()


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).pause()


class Stuck(Ids):
    def __init__(self, how):
        super().__init__(2)
        self.how = how

    def __getitem__(self, i):
        return self.how() if i else i


class StuckStream(Stream):
    def __iter__(self):
        return query_the_frame()


def prepared(loader, **options):
    return DataConnector(DataOptions(**options)).prepare_dataloader(loader)


@pytest.mark.parametrize(
    ("how", "options"), [(hold_the_gil, {}), (query_the_frame, {"auto_workers": True, "threads": 2})]
)
def test_the_warning_of_a_time_out_shows_the_stack_and_names_spawn(how, options):
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="timed out") as caught:
        warnings.filterwarnings("error", f"(?s).*in {how.__name__}")  # a slow start may time out first
        list(prepared(DataLoader(Stuck(how), num_workers=2, timeout=1), **options))
    text = str(caught.value)
    assert f"in {how.__name__}" in text and 'multiprocessing_context="spawn"' in text
    assert "pytest" not in text.replace("pytest-of", "") and "in watch" not in text


@pytest.mark.parametrize(("method", "timeout"), [("fork", 2), pytest.param("spawn", 30, marks=pytest.mark.slow)])
def test_so_does_the_error_which_names_spawn_only_after_a_fork(method, timeout):
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*in __iter__\n.*in query_the_frame$") as caught:
        list(prepared(DataLoader(StuckStream(1), num_workers=1, timeout=timeout, multiprocessing_context=method)))
    assert ('"spawn"' in str(caught.value)) == (method == "fork")


def test_so_does_the_warning_of_a_long_wait_in_a_plain_loop_and_the_worker_goes_on(monkeypatch, tmp_path):
    def until_warned():
        while not (tmp_path / "warned").exists():
            threading.Event().wait(0.01)
        return 1

    def show(message, *_):
        if "in until_warned" in str(message):
            (tmp_path / "warned").write_text(str(message))

    monkeypatch.setattr(long_waits, "_PATIENCE", 0.4)
    with warnings.catch_warnings():
        warnings.showwarning = show
        assert list(prepared(DataLoader(Stuck(until_warned), num_workers=1, timeout=30))) == [0, 1]
    assert "(index 1)" in (text := (tmp_path / "warned").read_text()) and "spawn" in text
