"""Our classes over those of ``pytorch_lightning``. They keep its names, which its profilers print."""

# mypy: disable-error-code="misc, name-defined"

from typing import Any

import pytorch_lightning as pl
from typing_extensions import Unpack

from lightning_data.iteration.modes import modes
from lightning_data.options import DataOptions
from lightning_data.trainer.arguments import NOT_GIVEN, TrainerArguments, with_arguments_of
from lightning_data.trainer.checkpoints import CheckpointsMixin
from lightning_data.trainer.combined_loader import LoadersMixin
from lightning_data.trainer.loops.epoch_loop import EpochLoopMixin
from lightning_data.trainer.loops.evaluation_loop import EvaluationLoopMixin
from lightning_data.trainer.loops.fit_loop import FitLoopMixin
from lightning_data.trainer.loops.prediction_loop import PredictionLoopMixin
from lightning_data.trainer.loops.results import ResultsMixin
from lightning_data.trainer.names import Lightning
from lightning_data.trainer.preemption import SignalsMixin
from lightning_data.trainer.starting import ConnectorMixin
from lightning_data.trainer.trainer import TrainerMixin, entry

_STOCK = Lightning(pl.__name__)


class _DataConnector(ConnectorMixin, _STOCK.Connector): ...


class _CheckpointConnector(CheckpointsMixin, _STOCK.Checkpoints): ...


class _SignalConnector(SignalsMixin, _STOCK.Signals): ...


class _FitLoop(FitLoopMixin, _STOCK.FitLoop): ...


class _TrainingEpochLoop(EpochLoopMixin, _STOCK.EpochLoop): ...


class _EvaluationLoop(EvaluationLoopMixin, _STOCK.EvaluationLoop): ...


class _PredictionLoop(PredictionLoopMixin, _STOCK.PredictionLoop): ...


class _ResultCollection(ResultsMixin, _STOCK.Results): ...


class _Loaders(LoadersMixin, _STOCK.CombinedLoader): ...


class Trainer(TrainerMixin, pl.Trainer):
    """Lightning's Trainer, with loaders that mean the same on any number of devices. Takes ``data`` in addition."""

    _lightning_names = _STOCK
    _part_classes = (
        _DataConnector,
        _CheckpointConnector,
        _SignalConnector,
        _FitLoop,
        _TrainingEpochLoop,
        _EvaluationLoop,
        _PredictionLoop,
        _ResultCollection,
    )
    _loaders_class = _Loaders

    @with_arguments_of(pl.Trainer.__init__)
    def __init__(self, *, data: DataOptions = NOT_GIVEN, **kwargs: Unpack[TrainerArguments]) -> None:
        super().__init__(**kwargs)
        self._attach_connector(data)

    fit = entry(pl.Trainer.fit)
    validate = entry(pl.Trainer.validate)
    test = entry(pl.Trainer.test)
    predict = entry(pl.Trainer.predict)


class CombinedLoader(pl.utilities.CombinedLoader):
    """Several loaders, in nested lists and dicts, as one. Either Trainer splits each member.

    ``mode`` is "min_size", "max_size_cycle", "max_size" or "sequential", as in Lightning.
    """

    def __init__(self, iterables: Any, mode: Any = "min_size") -> None:
        super().__init__(iterables, "min_size" if mode in modes() else mode)  # Lightning knows only its own four
        self._mode = mode
