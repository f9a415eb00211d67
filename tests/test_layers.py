import ast
from pathlib import Path

import pytorch_lightning as pl

import lightning_data
from lightning_data.trainer.names import listed_names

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
    "caching",
    "loaders",
    "pretraining",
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
    for path in PACKAGE.glob("*/**/*.py"):
        layer = path.relative_to(PACKAGE).parts[0]
        for top, *rest in imports(path):
            assert top != "lightning_data" or LAYERS.index(rest[0]) <= LAYERS.index(layer), path
            assert top not in LIGHTNING or layer == "trainer", path
            assert top not in ("torch", "multiprocessing") or layer != "order", path


def import_circles(package):
    """Returns the groups of modules that import each other, directly or not, and even if only for types."""
    paths = {path.relative_to(package.parent).with_suffix("").parts: path for path in package.rglob("*.py")}
    paths = {name[:-1] if name[-1] == "__init__" else name: path for name, path in paths.items()}
    reached = {}
    for name, path in paths.items():
        imported = (tuple(parts) if tuple(parts) in paths else tuple(parts[:-1]) for parts in imports(path))
        reached[name] = set(imported) & set(paths)
    for between in paths:
        for name in paths:
            if between in reached[name]:
                reached[name] |= reached[between]
    circles = ({other for other in reached[name] if name in reached[other]} for name in paths)
    return {frozenset(".".join(name[1:]) for name in circle) for circle in circles if circle}


def test_only_the_fit_loop_and_its_restorer_import_each_other():
    assert import_circles(PACKAGE) == {frozenset({"trainer.loops.fit_loop", "trainer.restorer"})}


def private_attributes(folder, wanted):
    nodes = (node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    names = (getattr(node, "attr", None) or node.name for node in nodes if wanted(node))
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_each_private_name_of_lightning_that_we_read_or_override_is_listed():
    def defines(node):
        return isinstance(node, ast.FunctionDef) or (isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store)

    def reaches_out(node):
        own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
        return isinstance(node, ast.FunctionDef | ast.Attribute) and not own

    theirs = private_attributes(Path(pl.__file__).parent / "loops", defines)
    theirs |= private_attributes(Path(pl.__file__).parent / "trainer", defines)
    used = private_attributes(PACKAGE / "trainer", reaches_out) & theirs
    assert len(used) > 20 and used - listed_names() == {"_computed"}  # which is torchmetrics's


def test_the_public_names():
    names = "CombinedLoader CycleIterator DataConnector DataOptions FileStream LengthBatchSampler MixSampler Trainer"
    names += " batches_at cache install mix pack setup_dataloaders shard share"
    assert " ".join(lightning_data.__all__) == names
    assert all(hasattr(lightning_data, name) for name in lightning_data.__all__)
