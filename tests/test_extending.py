"""A new order, iterator or combining mode is one class, and splitting and resuming hold for it."""

import re
from collections import deque
from itertools import islice
from pathlib import Path

from torch.utils.data import DataLoader

from lightning_data import CombinedLoader, shard
from lightning_data.iteration.modes import Mode
from lightning_data.iteration.opener import Opener
from lightning_data.loaders.batch import Wrapper
from tests.conformance import assert_resumes_anywhere
from tests.kit import Augmented, Ids, Shuffled, batches, seen

MANUAL = Path(__file__).parent.parent / "docs" / "architecture.md"


def test_the_manuals_order():
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], example := {})
    assert_resumes_anywhere(lambda: DataLoader(Ids(8), 2, sampler=example["ReversedSampler"](8)), ranks=2)
    assert [seen("whole", rank=rank, epoch=0) for rank in (0, 1)] == [[7, 5, 3, 1], [6, 4, 2, 0]]


class ReadsFarAhead(Wrapper):
    def __init__(self, inner):
        super().__init__(inner)
        self.ready = deque()

    def __next__(self):
        self.ready.extend(islice(self.inner, 3 - len(self.ready)))
        if not self.ready:
            raise StopIteration
        return self.ready.popleft()


def test_an_iterator_that_reads_ahead(monkeypatch):
    opened = Opener.__call__
    monkeypatch.setattr(Opener, "__call__", lambda *arguments: ReadsFarAhead(opened(*arguments)))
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
