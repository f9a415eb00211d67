"""One device with workers, where something that Linux and its builds of torch have is missing."""

import os
from pathlib import Path

import pytest

from tests.kit import assert_once, batches, notes, python, seen, warned


def pretend(system):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(f"from tests.systems import pretend\npretend.{system}()")
    os.environ["PYTHONPATH"] += os.pathsep + str(Path("site").resolve())


@pytest.mark.parametrize(
    ("system", "platform", "distributed"),
    [
        pytest.param("macos", "darwin", True, marks=pytest.mark.slow),
        pytest.param("windows", "win32", True, marks=pytest.mark.slow),
        ("torch_without_distributed", "linux", False),
    ],
)
@pytest.mark.timeout(320)
def test_it_trains_validates_and_resumes_with_workers(system, platform, distributed):
    pretend(system)
    python("-m", "tests.systems.laptop", timeout=300)
    assert {tuple(each.values()) for each in notes("system")} == {(n, platform, distributed) for n in (None, 0, 1)}
    assert_once(map(int, seen("whole", stage="train", epoch=1)), range(100, 112))
    assert batches("resumed", stage="train") == batches("whole", stage="train")[2:]
    assert_once(seen("resumed", stage="val", epoch=1), range(100, 105))
    assert_once(seen("whole", stage="test"), range(100, 105))
    whole, resumed = notes("results")
    assert resumed == {**whole, "total": 510}
    assert len(warned("exited with code 3")) == 1
