"""The Trainer for users of ``import lightning``."""

from lightning_data.trainer.for_lightning import Trainer

__all__ = ["Trainer"]
