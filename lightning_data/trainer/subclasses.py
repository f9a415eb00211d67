"""Defines our subclasses of Lightning's loops and connectors, for either of its two packages."""

import types
from typing import Any

from lightning_data.trainer.checkpoints import CheckpointsMixin
from lightning_data.trainer.combined_loader import LoadersMixin
from lightning_data.trainer.loops.epoch_loop import EpochLoopMixin
from lightning_data.trainer.loops.evaluation_loop import EvaluationLoopMixin
from lightning_data.trainer.loops.fit_loop import FitLoopMixin
from lightning_data.trainer.loops.prediction_loop import PredictionLoopMixin
from lightning_data.trainer.loops.results import ResultsMixin
from lightning_data.trainer.names import Lightning
from lightning_data.trainer.preemption import SignalsMixin
from lightning_data.trainer.prepare_data import PrepareDataMixin


def define_subclasses(lightning: Lightning, module: dict[str, Any]) -> dict[type, type]:
    """Returns our subclass of each of Lightning's classes, and adds it to a module's globals, where pickle finds it.

    Loops and connectors keep Lightning's class names, which its profilers print.
    """
    mixins = {
        lightning.Connector: PrepareDataMixin,
        lightning.Checkpoints: CheckpointsMixin,
        lightning.Signals: SignalsMixin,
        lightning.FitLoop: FitLoopMixin,
        lightning.EpochLoop: EpochLoopMixin,
        lightning.EvaluationLoop: EvaluationLoopMixin,
        lightning.PredictionLoop: PredictionLoopMixin,
        lightning.Results: ResultsMixin,
        lightning.CombinedLoader: LoadersMixin,
    }
    subclasses = {}
    for stock, mixin in mixins.items():
        name = "_Loaders" if mixin is LoadersMixin else stock.__name__  # `CombinedLoader` is a public name of ours
        subclasses[stock] = module[name] = types.new_class(name, (mixin, stock))
        subclasses[stock].__module__ = module["__name__"]
    return subclasses
