"""Makes users' training hooks fit a resume: some run again, some have nothing to work on, and some run too late."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lightning_data.integration.buffers import find_buffers
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.overrides import override_method


@contextmanager
def checkpointed_state_kept(trainer: Any) -> Iterator[None]:
    """Around a hook that runs a second time: the checkpoint already holds what it did to these."""
    owners = trainer.lightning_module, *trainer.callbacks
    homes = {str(getattr(owner.on_train_epoch_start, "__module__", "")).partition(".")[0] for owner in owners}
    users = bool(homes - {trainer._api.package.partition(".")[0]})  # Lightning's own hooks change no tensors
    tensors = _copies(_tensors(trainer.lightning_module)) if users else {}
    optimizers = [_KeptOptimizer(optimizer, with_state=users) for optimizer in trainer.optimizers]
    schedulers = [_kept(config.scheduler) for config in trainer.lr_scheduler_configs]
    callbacks = [each for each in trainer.callbacks if trainer._api.is_overridden("on_train_epoch_start", each)]
    states = list(map(_kept, callbacks))
    yield
    _put_back(_tensors(trainer.lightning_module), tensors)
    for kept, optimizer in zip(optimizers, trainer.optimizers, strict=False):  # the hook may have made new ones
        kept.restore(optimizer)
    now = [config.scheduler for config in trainer.lr_scheduler_configs]
    for holder, (kind, state) in (*zip(now, schedulers, strict=False), *zip(callbacks, states, strict=True)):
        if kind is type(holder) and fingerprint(state) != fingerprint(holder.state_dict()):
            holder.load_state_dict(state)


def _kept(holder: Any) -> tuple[Any, Any]:
    return type(holder), copy.deepcopy(holder.state_dict())


class _KeptOptimizer:
    def __init__(self, optimizer: Any, with_state: bool) -> None:
        state = getattr(optimizer, "state", {}) if with_state else {}
        self._entries = {key: dict(entry) for key, entry in state.items() if isinstance(entry, dict)}
        self._copies = {key: _copies(entry) for key, entry in self._entries.items()}
        self._settings = [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]

    def restore(self, optimizer: Any) -> None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for key, entry in self._entries.items():
            if id(key) in held or not torch.is_tensor(key):
                optimizer.state[key] = entry
                _put_back(entry, self._copies[key])
        for group, setting in zip(optimizer.param_groups, self._settings, strict=False):
            group.update(setting)


def _tensors(module: Any) -> dict[str, Any]:
    return {**dict(module.named_parameters()), **{name: holder[key] for name, holder, key in find_buffers(module)}}


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_meta


def _copies(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    """On the CPU, where the checkpoint that they came from has just been."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items() if _is_plain(tensor)}


def _put_back(tensors: dict[str, Any], copies: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if name in copies and _is_plain(tensor) and tensor.shape == copies[name].shape:
            if not torch.equal(tensor.detach().cpu(), copies[name]):
                tensor.detach().copy_(copies[name])


@contextmanager
def forgiving_epoch_end(trainer: Any) -> Iterator[None]:
    """For an epoch whose batches all ran before the checkpoint.

    Stock Lightning skips its end, so code that works there may count on a step before it. Each hook is forgiven by
    itself, so that all ranks reach the same collectives after it.
    """

    def forgive(owner: object, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            hook(*args, **kwargs)
        except Exception as error:
            saving = isinstance(owner, trainer._api.Checkpoint) and not isinstance(error, trainer._api.Misconfiguration)
            if saving or isinstance(error, OSError):
                raise
            trainer._api.warn(
                f"`{type(owner).__name__}.{name}` was cut short by {error!r}. All batches of the epoch ran"
                " before the checkpoint, so it has none of their outputs. Training goes on with the next epoch."
            )

    with ExitStack() as stack:
        hooks = [(owner, "on_train_epoch_end") for owner in (trainer.lightning_module, *trainer.callbacks)]
        for owner, name in (*hooks, (trainer.fit_loop.epoch_loop, "update_lr_schedulers")):
            stack.enter_context(override_method(owner, name, partial(forgive, owner, name)))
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
            stack.enter_context(override_method(trainer.lightning_module, "on_train_batch_end", then_save))
            for callback in trainer.checkpoint_callbacks:
                stack.enter_context(override_method(callback, "on_train_batch_end", put_off))
        yield
