"""Your DataLoader means the same on one device or a thousand, interrupted or not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_data.caching.cache import cache
from lightning_data.connector.connector import DataConnector
from lightning_data.fabric import setup_dataloaders
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.samplers.length_batch_sampler import LengthBatchSampler
from lightning_data.loaders.samplers.mix_sampler import MixSampler
from lightning_data.loaders.streams.mixing import mix
from lightning_data.loaders.streams.sharding import shard
from lightning_data.memory.sharing import share
from lightning_data.options import DataOptions
from lightning_data.pretraining.files.file_stream import FileStream
from lightning_data.pretraining.packing import pack
from lightning_data.trainer.install import install
from lightning_data.trainer.steps.reproducing import batches_at

if TYPE_CHECKING:
    from lightning_data.trainer.for_pytorch_lightning import CombinedLoader, Trainer

__all__ = [
    "CombinedLoader",
    "CycleIterator",
    "DataConnector",
    "DataOptions",
    "FileStream",
    "LengthBatchSampler",
    "MixSampler",
    "Trainer",
    "batches_at",
    "cache",
    "install",
    "mix",
    "pack",
    "setup_dataloaders",
    "shard",
    "share",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports ``pytorch_lightning`` on first use, so that workers and users of ``lightning`` do without it."""
        if name in ("CombinedLoader", "Trainer"):
            return getattr(import_module("lightning_data.trainer.for_pytorch_lightning"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
