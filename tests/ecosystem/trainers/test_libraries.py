"""Libraries that build their own Trainer, each run as a user's script on stock Lightning and under `install`."""

import contextlib
import re
from pathlib import Path

import pytest

from tests.kit import assert_once, notes, python, seen, warned

pytestmark = [pytest.mark.timeout(620), pytest.mark.parametrize("ranks", [1, 2])]


def run(program, ranks, repeated=()):
    """Leaves the notes of the run under `install` in the working directory."""

    def warnings_of(kind):
        python("-m", f"tests.ecosystem.trainers.programs.{program}", kind, ranks, timeout=300)
        return {re.sub(r"\d+", "0", text.replace(str(Path.cwd()), "")) for text in warned()}

    Path("stock").mkdir()
    with contextlib.chdir("stock"):
        stock = warnings_of("stock")
        padded = len(seen(stage="val", epoch=0))
    assert warnings_of("ours") - stock == set()
    assert padded == 7 + (ranks - 1)
    for epoch in (0, 1):
        assert_once(seen(stage="train", epoch=epoch), range(24))
        assert_once(seen(stage="val", epoch=epoch), [*range(100, 107), *repeated])
    assert seen(stage="train", epoch=0) != seen(stage="train", epoch=1)
    for saved in filter(Path.is_file, [*Path().glob("model.pt"), *Path().glob("model/*")]):
        assert b"lightning_data." not in saved.read_bytes(), f"{saved} would not load without this package"
    predictions = notes("predictions")
    assert sorted(each["rank"] for each in predictions) == list(range(ranks))
    return predictions


def test_darts(ranks):
    for each in run("with_darts", ranks):
        assert each["starts"] == list(range(5, 12))


def test_pytorch_tabular(ranks):
    for each in run("with_tabular", ranks):
        assert each["count"] == 7 and each["reported"] == pytest.approx(each["error"], rel=1e-5)
    assert_once(seen(stage="test"), range(200, 207))


def test_scvi_tools(ranks):
    """Its own sampler pads the validation data, as on stock, and the report says so."""
    for each in run("with_scvi", ranks, repeated=[100] * (ranks - 1)):
        assert each["shape"] == [31, 2]
    assert [each["repeated"] for each in notes("report")] == [{"train": 0, "val": 2 * (ranks - 1)}] * ranks
    (history,) = [each["history"] for each in notes("predictions", rank=0)]
    assert "elbo_validation" in history and "data_wait_share" not in history
