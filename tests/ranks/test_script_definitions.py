"""What a script defines reaches a spawned process, and costs nothing if that process defines it too."""

from pathlib import Path

from tests.kit import python

SCRIPT = """
import torch
from lightning_data.objects.pickling import Pickler

TABLE = torch.zeros(1000)
TEXT = "x" * 10**7

class TopLevel:
    def __getitem__(self, i):
        return TABLE[i], TEXT[i]

if __name__ == "__main__":
    print(len(Pickler.dumps(TopLevel())) < 1000, TABLE.is_shared())
"""


def test_a_class_that_comes_with_the_script_leaves_its_globals_behind():
    Path("script.py").write_text(SCRIPT)
    assert python("script.py") == "True False\n"
