"""Puts the CUDA feed into Lightning's transfer of a batch, if no code of the user's gets the batch before that."""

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
    if not (run.options.fast_paths and has_feed(adapter.device)) or _looks_at_host_batches(adapter):
        return None
    feed = CudaFeed(adapter.device, run.local_ranks)
    run.scope.callback(feed.close)
    run.scope.enter_context(override_method(adapter.module, _TRANSFER, partial(_transfer, feed)))
    return feed


def _looks_at_host_batches(adapter: Adapter) -> bool:
    """Returns whether code of the user's gets batches before they are moved."""
    module, trainer = adapter.module, adapter.trainer
    steps = module.training_step, module.validation_step, module.test_step, module.predict_step
    if not all(map(_is_lightnings, (trainer.precision_plugin.convert_input, trainer.strategy.batch_to_device))):
        return True
    fetches = any(takes_iterator(step) for step in steps if callable(step))
    return fetches or _has_hook(adapter, _TRANSFER, "on_before_batch_transfer")


def _is_lightnings(method: object) -> bool:
    return getattr(method, "__module__", "").partition(".")[0] in ("lightning", "pytorch_lightning", "lightning_fabric")


def _has_hook(adapter: Adapter, *hooks: str) -> bool:
    owners = adapter.module, adapter.datamodule
    return any(adapter.lightning.is_overridden(hook, owner) for hook in hooks for owner in owners)


def _transfer(feed: CudaFeed, move: Callable[..., Any], batch: Any, device: torch.device, dataloader_idx: int) -> Any:
    return move(feed.copy(batch) if device == feed.device else batch, device, dataloader_idx)
