"""Binds the mixins to ``pytorch_lightning``."""

from typing import Unpack

import pytorch_lightning as pl

from lightning_data.integration import mixins
from lightning_data.integration.api import Api
from lightning_data.integration.arguments import TrainerArguments
from lightning_data.integration.trainer import TrainerMixin, entry, with_arguments_of
from lightning_data.options import DataOptions

_API = Api(pl.__name__)
_PARTS = mixins.bind(_API, globals())


class Trainer(TrainerMixin, pl.Trainer):
    """Lightning's Trainer, with loaders that mean the same on any number of devices. Takes ``data`` in addition."""

    _api, _parts = _API, _PARTS

    @with_arguments_of(pl.Trainer.__init__)
    def __init__(self, *, data: DataOptions = DataOptions(), **kwargs: Unpack[TrainerArguments]) -> None:
        super().__init__(**kwargs)
        self._attach(data)

    fit = entry(pl.Trainer.fit)
    validate = entry(pl.Trainer.validate)
    test = entry(pl.Trainer.test)
    predict = entry(pl.Trainer.predict)


class CombinedLoader(pl.utilities.CombinedLoader):
    """Several loaders, in nested lists and dicts, as one. Either Trainer splits each member.

    ``mode`` is "min_size", "max_size_cycle", "max_size" or "sequential", as in Lightning.
    """
