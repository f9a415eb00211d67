"""Makes users' training hooks fit a resume: some run again, some have nothing to work on, and some run too late."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lightning_data.connector.shadows import shadowed
from lightning_data.integration.buffers import find_buffers
from lightning_data.ranks.fingerprint import fingerprint

_SMALL = 2**12  # elements of a tensor that a hook may plausibly schedule, such as a temperature


@contextmanager
def checkpointed_state_kept(trainer: Any) -> Iterator[None]:
    """Around a hook that runs a second time: the checkpoint already holds what it did to these."""
    module = trainer.lightning_module
    tensors = {name: t.clone() for name, t in _small_tensors(module).items()}
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [{key: copy.deepcopy(value) for key, value in group.items() if key != "params"} for group in groups]
    holders = [config.scheduler for config in trainer.lr_scheduler_configs]
    holders += [each for each in trainer.callbacks if trainer._api.is_overridden("on_train_epoch_start", each)]
    states = [copy.deepcopy(holder.state_dict()) for holder in holders]
    yield
    with torch.no_grad():
        for name, tensor in _small_tensors(module).items():
            if name in tensors and tensors[name].shape == tensor.shape:
                tensor.copy_(tensors[name])
    for group, setting in zip(groups, settings, strict=True):
        group.update(setting)
    for holder, state in zip(holders, states, strict=True):
        if fingerprint(holder.state_dict()) != fingerprint(state):
            holder.load_state_dict(state)


def _small_tensors(module: Any) -> dict[str, torch.Tensor]:
    tensors = {**dict(module.named_parameters()), **{name: holder[key] for name, holder, key in find_buffers(module)}}
    plain = (torch.Tensor, torch.nn.Parameter)
    return {name: t.detach() for name, t in tensors.items() if type(t) in plain and t.numel() <= _SMALL}


@contextmanager
def forgiving_epoch_end(trainer: Any) -> Iterator[None]:
    """For an epoch whose batches all ran before the checkpoint.

    Stock Lightning skips its end, so code that works there may count on a step before it. Each hook is forgiven by
    itself, so that all ranks reach the same collectives after it.
    """

    def forgive(owner: object, hook: Callable[..., Any], *args: Any) -> None:
        try:
            hook(*args)
        except Exception as error:
            saving = isinstance(owner, trainer._api.Checkpoint) and not isinstance(error, trainer._api.Misconfiguration)
            if saving or isinstance(error, OSError):
                raise
            trainer._api.warn(
                f"`{type(owner).__name__}.on_train_epoch_end` was cut short by {error!r}. All batches of the epoch ran"
                " before the checkpoint, so it has none of their outputs. Training goes on with the next epoch."
            )

    with ExitStack() as stack:
        for owner in (trainer.lightning_module, *trainer.callbacks):
            stack.enter_context(shadowed(owner, "on_train_epoch_end", partial(forgive, owner)))
        yield


@contextmanager
def saving_last(trainer: Any) -> Iterator[None]:
    """Runs checkpoint callbacks after the module's ``on_train_batch_end``, as Lightning does at an epoch's end.

    Otherwise what that hook does, such as updating an average of the weights, would be lost for the saved step.
    """
    due: list[Callable[[], None]] = []

    def put_off(hook: Callable[..., Any], *args: Any) -> None:
        due.append(partial(hook, *args))

    def then_save(hook: Callable[..., Any], *args: Any) -> None:
        hook(*args)
        while due:
            due.pop(0)()

    with ExitStack() as stack:
        if trainer.checkpoint_callbacks and trainer._api.is_overridden("on_train_batch_end", trainer.lightning_module):
            stack.enter_context(shadowed(trainer.lightning_module, "on_train_batch_end", then_save))
            for callback in trainer.checkpoint_callbacks:
                stack.enter_context(shadowed(callback, "on_train_batch_end", put_off))
        yield
