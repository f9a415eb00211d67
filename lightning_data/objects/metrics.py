"""Finds torchmetrics objects."""

from collections.abc import Mapping
from types import FunctionType, MethodType

from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from lightning_data.objects.walk import find


def metrics_in(module: object, others: Mapping[str, object], stop: object) -> dict[str, Metric]:
    """Returns the metrics in the module and in ``others``, named as by ``named_modules``. It skips ``stop``."""

    def enter(value: object) -> bool:
        return value is not stop and not isinstance(value, Dataset | DataLoader | FunctionType | MethodType)

    found = find({"": module, **others}, lambda value: isinstance(value, Metric), enter, depth=7)
    return {path[2:] if path.startswith("..") else path: metric for path, metric in found.items()}
