"""Defines our Trainer for users of ``lightning.pytorch``."""

# mypy: disable-error-code="misc, assignment"

import lightning.pytorch as pl
from typing_extensions import Unpack

from lightning_data.options import DataOptions
from lightning_data.trainer.arguments import NOT_GIVEN, TrainerArguments, with_arguments_of
from lightning_data.trainer.names import Lightning
from lightning_data.trainer.subclasses import define_subclasses
from lightning_data.trainer.trainer import TrainerMixin, entry


class Trainer(TrainerMixin, pl.Trainer):
    """Lightning's Trainer, with loaders that mean the same on any number of devices. Takes ``data`` in addition."""

    _lightning_names = Lightning(pl.__name__)
    _lightning_subclasses = define_subclasses(_lightning_names, globals())

    @with_arguments_of(pl.Trainer.__init__)
    def __init__(self, *, data: DataOptions = NOT_GIVEN, **kwargs: Unpack[TrainerArguments]) -> None:
        super().__init__(**kwargs)
        self._attach_connector(data)

    fit = entry(pl.Trainer.fit)
    validate = entry(pl.Trainer.validate)
    test = entry(pl.Trainer.test)
    predict = entry(pl.Trainer.predict)
