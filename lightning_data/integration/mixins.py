"""Which mixin goes over which of Lightning's parts."""

from typing import Any

from lightning_data.integration.api import Api
from lightning_data.integration.building import Loaders
from lightning_data.integration.checkpoints import CheckpointsMixin
from lightning_data.integration.epoch_loop import EpochLoopMixin
from lightning_data.integration.evaluation_loop import EvaluationLoopMixin
from lightning_data.integration.fit_loop import FitLoopMixin
from lightning_data.integration.prediction_loop import PredictionLoopMixin
from lightning_data.integration.preparing import ConnectorMixin
from lightning_data.integration.results import ResultsMixin

_MIXINS = {
    "Connector": ConnectorMixin,
    "Checkpoints": CheckpointsMixin,
    "FitLoop": FitLoopMixin,
    "EpochLoop": EpochLoopMixin,
    "EvaluationLoop": EvaluationLoopMixin,
    "PredictionLoop": PredictionLoopMixin,
    "Results": ResultsMixin,
    "CombinedLoader": Loaders,
}


def bind(api: Api, module: dict[str, Any]) -> dict[str, type]:
    """Defines the subclasses in a module's namespace, where pickle finds them.

    They keep the names of Lightning's classes, which its profilers print.
    """
    parts = {}
    for name, mixin in _MIXINS.items():
        stock, home = getattr(api, name), f"_Bound{name}"
        parts[name] = module[home] = type(stock)(
            stock.__name__, (mixin, stock), {"__module__": module["__name__"], "__qualname__": home}
        )
    return parts
