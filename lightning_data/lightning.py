"""The Trainer for users of ``import lightning``."""

from lightning_data.integration.for_lightning import Trainer

__all__ = ["Trainer"]
