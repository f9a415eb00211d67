"""Puts the CUDA feed into Lightning's transfer of a batch, where no hook of the user's could tell."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_data.objects.overrides import override_method
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.fetcher_source import takes_iterator
from lightning_data.workers.transport.cuda import CudaFeed, has_feed

_TRANSFER = "transfer_batch_to_device"


def open_feed(adapter: Adapter) -> CudaFeed | None:
    run = adapter.run
    if not (run.options.fast_paths and has_feed(adapter.device)):
        return None
    feed = CudaFeed(adapter.device, moves_datasets=not _looks_at_host_batches(adapter))
    run.scope.callback(feed.close)
    if not _has_hook(adapter, _TRANSFER):
        run.scope.enter_context(override_method(adapter.module, _TRANSFER, partial(_transfer, feed)))
    return feed


def _looks_at_host_batches(adapter: Adapter) -> bool:
    """Returns whether code of the user's gets batches before they are moved."""
    steps = adapter.module.training_step, adapter.module.validation_step
    fetches = any(takes_iterator(step) for step in steps if callable(step))
    return fetches or _has_hook(adapter, _TRANSFER, "on_before_batch_transfer")


def _has_hook(adapter: Adapter, *hooks: str) -> bool:
    owners = adapter.module, adapter.datamodule
    return any(adapter.lightning.is_overridden(hook, owner) for hook in hooks for owner in owners)


def _transfer(feed: CudaFeed, move: Callable[..., Any], batch: Any, device: torch.device, dataloader_idx: int) -> Any:
    return move(feed.copy(batch) if device == feed.device else batch, device, dataloader_idx)
