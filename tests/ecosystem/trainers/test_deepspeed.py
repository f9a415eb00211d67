"""DeepSpeed on the CPU. It counts its accumulation windows over epochs, and Lightning within each."""

import pytest

from tests.kit import assert_once, notes, python

pytestmark = pytest.mark.timeout(320)


@pytest.mark.parametrize(
    ("ranks", "stage", "batches", "inexact"),
    [
        (2, 2, 4, set()),
        (2, 3, 4, set()),
        (1, 1, 3, {"3-end", "4", "5", "6"}),
        (2, 2, 3, {"3-end", "4", "5", "6"}),
    ],
)
def test_a_resume_is_exact_or_else_warns(ranks, stage, batches, inexact):
    python("-m", "tests.ecosystem.trainers.programs.with_deepspeed", ranks, stage, batches, timeout=300)
    whole = {run["rank"]: run for run in notes("runs", name="whole")}
    assert_once([i for run in whole.values() for i in run["ids"]], [*range(2 * ranks * batches)] * 3)
    resumed = [run for run in notes("runs") if run["name"] != "whole"]
    assert len(resumed) == ranks * (2 * batches + 2)
    for run in resumed:
        unbroken = whole[run["rank"]]
        assert run["ids"] == unbroken["ids"][-len(run["ids"]) :]
        assert (run["weights"] != unbroken["weights"]) == (run["name"] in inexact), run["name"]
        warns = run["name"] in inexact and run["rank"] == 0
        assert ["multiple of `accumulate_grad_batches=2`" in text for text in run["told"]] == [True] * warns
