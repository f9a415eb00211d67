"""A new order, feature or combining mode is one class, and splitting, evaluating and resuming hold for it.

The order and the feature are those that the manual shows.
"""

import re
from pathlib import Path

import pytest
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader

from lightning_data import CombinedLoader, shard
from lightning_data.iteration import opener
from lightning_data.iteration.modes import Mode
from tests.conformance import assert_resumes_anywhere
from tests.kit import Augmented, Ids, Shuffled, batches, note, notes, raises, seen
from tests.loops.front_ends import FRONT_ENDS, evaluate, train

MANUAL = Path(__file__).parent.parent / "docs" / "architecture.md"


def from_the_manual(name):
    (code,) = (
        block for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL) if f"class {name}" in block
    )
    exec(code, example := {})
    return example[name]


def test_the_manuals_order():
    assert_resumes_anywhere(lambda: DataLoader(Ids(8), 2, sampler=from_the_manual("ReversedSampler")(8)), ranks=2)
    assert [seen("whole", rank=rank, epoch=0) for rank in (0, 1)] == [[7, 5, 3, 1], [6, 4, 2, 0]]


@pytest.fixture
def refuses_nan(monkeypatch):
    class Noted(from_the_manual("RefusesNan")):
        def __next__(self):
            try:
                return super().__next__()
            except ValueError as error:
                note("refused", text=str(error))
                raise

    monkeypatch.setattr(opener, "FEATURES", [Noted])


CLEAN = [*map(float, range(13))]
SPOILED = [*CLEAN[:12], float("nan")]  # in the last step, which only one rank has


@pytest.mark.usefixtures("refuses_nan")
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_the_manuals_feature_sees_every_batch_of_training_and_of_evaluation_on_several_ranks(front_end):
    with raises(ValueError, r"has a NaN among its samples \[.*12"):
        train(front_end, 1, lambda: DataLoader(SPOILED, 2))
    for data, samples in ((SPOILED, "12]."), (shard(SPOILED), "of the stream.")):
        with pytest.raises(ProcessRaisedException):  # of whichever rank ends first
            evaluate(front_end, 3, lambda data=data: DataLoader(data, 2))
        assert notes("refused")[-1]["text"].endswith(samples)


@pytest.mark.usefixtures("refuses_nan")
def test_the_manuals_feature_leaves_cut_steps_and_resumes_exact():
    evaluate("trainer", 3, lambda: DataLoader(CLEAN, 2), communicates=True)
    assert batches("gathered") == [CLEAN] * 3
    assert_resumes_anywhere(lambda: [DataLoader(Augmented(8), 2, shuffle=True), DataLoader(shard(Shuffled(8)), 2)])


class AsLongAsTheFirst(Mode):
    name, restarts = "first_size", True

    def length(self, lengths):
        return lengths[0]

    def is_over(self, ended):
        return ended[0]


def test_a_combining_mode():
    assert_resumes_anywhere(
        lambda: CombinedLoader([DataLoader(Ids(size), shuffle=True) for size in (6, 2, 10)], "first_size"),
        ranks=2,
        max_epochs=1,
    )
    assert [len(batch) for batch in batches("whole", rank=0)] == [3, 3, 3]
