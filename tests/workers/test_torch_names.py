"""`torch_names` lists every private name of torch that loading uses, and torch has them."""

import ast
from pathlib import Path

from torch.utils.data import DataLoader

from lightning_data.workers import torch_names
from tests.kit import Ids

WORKERS = Path(torch_names.__file__).parent
LISTED = {*torch_names.ITERATOR_SETTINGS, *torch_names.ITERATOR_MEMBERS}


def test_torch_has_them():
    loader = DataLoader(Ids(2), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert [name for name in LISTED if not hasattr(iterator, name)] == []
    assert getattr(loader, torch_names.CACHED_ITERATOR) is iterator and hasattr(loader, torch_names.MAKE_ITERATOR)
    assert torch_names.worker_module._worker_info is None
    iterator._shutdown_workers()


def test_no_other_file_uses_one_that_is_not_listed():
    iterator = iter(DataLoader(Ids(2), num_workers=1))
    torchs = {name for name in dir(iterator) if name.startswith("_") and not name.startswith("__")}
    list(iterator)
    paths = [*WORKERS.rglob("*.py"), WORKERS.parent / "loaders/rank_copy.py"]
    for path in set(paths) - {Path(torch_names.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names):
                    assert not (name.startswith("torch.") and "._" in name), path
            elif isinstance(node, ast.Attribute) and not ast.unparse(node).startswith("self."):
                assert not (ast.unparse(node).startswith("torch.") and node.attr.startswith("_")), path
                assert node.attr not in torchs - LISTED, path
