"""Runs checkpoint callbacks after the module's ``on_train_batch_end``, as Lightning does at an epoch's end."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_data.objects.overrides import override_method
from lightning_data.trainer.adapter import Adapter


@contextmanager
def saving_after_module_hook(adapter: Adapter) -> Iterator[None]:
    """Delays the callbacks, so that a checkpoint holds what that hook does, such as updating an average of weights."""
    due: list[Callable[[], None]] = []

    def put_off(hook: Callable[..., Any], *args: Any) -> None:
        due.append(partial(hook, *args))

    def save_first(following: Callable[[], None]) -> None:
        while due:
            with adapter.as_in_hook("on_train_batch_end"):
                due.pop(0)()
        following()

    with ExitStack() as stack:
        callbacks = adapter.trainer.checkpoint_callbacks
        if callbacks and adapter.lightning.is_overridden("on_train_batch_end", adapter.module):
            # Lightning calls this method right after the module's hook.
            stack.enter_context(override_method(adapter.trainer._logger_connector, "on_batch_end", save_first))
            for callback in callbacks:
                stack.enter_context(override_method(callback, "on_train_batch_end", put_off))
        yield
