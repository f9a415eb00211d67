import ast
from pathlib import Path

import lightning_data

PACKAGE = Path(lightning_data.__file__).parent
LAYERS = [
    "options",
    "order",
    "objects",
    "randomness",
    "ranks",
    "memory",
    "report",
    "workers",
    "loaders",
    "iteration",
    "checkpoint",
    "connector",
    "trainer",
]
LIGHTNING = {"pytorch_lightning", "lightning", "lightning_fabric"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down_the_layers():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS[1:])
    for path in PACKAGE.glob("*/*.py"):
        layer = path.parent.name
        for top, *rest in imports(path):
            assert top != "lightning_data" or LAYERS.index(rest[0]) <= LAYERS.index(layer), path
            assert top not in LIGHTNING or layer == "trainer", path
            assert top not in ("torch", "multiprocessing") or layer != "order", path


def test_the_public_names():
    names = "CombinedLoader CycleIterator DataConnector DataOptions Trainer setup_dataloaders shard share"
    assert " ".join(lightning_data.__all__) == names
    assert all(hasattr(lightning_data, name) for name in lightning_data.__all__)
