"""Adds our argument to those of Lightning's Trainer, and checks the arguments of ``fit`` and its like."""

import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

from lightning_data.options import DataOptions
from lightning_data.trainer.names import Lightning, package_of

F = TypeVar("F", bound=Callable[..., Any])

NOT_GIVEN = DataOptions()  # the default of `data`, for which the options of `install` stand in
_DATA_ARGUMENTS = ("train_dataloaders", "val_dataloaders", "dataloaders", "datamodule")
_IMPORTS = {"pytorch_lightning": "lightning_data", "lightning.pytorch": "lightning_data.lightning"}


class TrainerArguments(TypedDict, total=False):
    """Lists Lightning's arguments for editors and type checkers, which cannot extend an inherited signature.

    ``Any`` stands where each of Lightning's two packages has types of its own.
    """

    accelerator: Any
    strategy: Any
    devices: list[int] | str | int
    num_nodes: int
    precision: Any
    logger: Any
    callbacks: Any
    fast_dev_run: int | bool
    max_epochs: int | None
    min_epochs: int | None
    max_steps: int
    min_steps: int | None
    max_time: str | timedelta | dict[str, int] | None
    limit_train_batches: int | float | None
    limit_val_batches: int | float | None
    limit_test_batches: int | float | None
    limit_predict_batches: int | float | None
    overfit_batches: int | float
    val_check_interval: int | float | str | timedelta | dict[str, int] | None
    check_val_every_n_epoch: int | None
    num_sanity_val_steps: int | None
    log_every_n_steps: int | None
    enable_checkpointing: bool | None
    enable_progress_bar: bool | None
    enable_model_summary: bool | None
    accumulate_grad_batches: int
    gradient_clip_val: int | float | None
    gradient_clip_algorithm: str | None
    deterministic: bool | Literal["warn"] | None
    benchmark: bool | None
    inference_mode: bool
    use_distributed_sampler: bool
    profiler: Any
    detect_anomaly: bool
    barebones: bool
    plugins: Any
    sync_batchnorm: bool
    reload_dataloaders_every_n_epochs: int
    default_root_dir: str | Path | None
    enable_autolog_hparams: bool
    model_registry: str | None


def with_arguments_of(stock: Callable[..., Any]) -> Callable[[F], F]:
    """Shows Lightning's arguments beside ours, to LightningCLI and to Lightning's ``PL_TRAINER_*`` defaults."""

    def decorate(init: F) -> F:
        theirs = inspect.signature(stock)
        vars(init)["__signature__"] = theirs.replace(
            parameters=[*theirs.parameters.values(), inspect.signature(init).parameters["data"]]
        )
        init.__annotations__ = {**stock.__annotations__, "data": DataOptions}
        ours = "Args:\n            data: Settings of lightning_data.\n"
        init.__doc__ = (stock.__doc__ or "").replace("Args:\n", ours, 1)
        return init

    return decorate


def check_arguments(lightning: Lightning, method: str, given: Mapping[str, Any]) -> None:
    for value in given.values():
        for kind in ("LightningModule", "LightningDataModule"):
            package = package_of(getattr(value, "_orig_mod", value), "core", kind)  # `torch.compile` wraps a module
            if package not in (None, lightning.package):
                raise TypeError(
                    f"`{type(value).__name__}` is a `{package}.{kind}`, and this Trainer is for `{lightning.package}`."
                    f" Use `from {_IMPORTS[package]} import Trainer`, and take all of Lightning's names from"
                    f" `{package}`."
                )
    passed = {name: value for name, value in given.items() if name in _DATA_ARGUMENTS and value is not None}
    if len(passed) > 1 and any(package_of(value, "core", "LightningDataModule") for value in passed.values()):
        stock = (
            "`train_dataloader` or `val_dataloaders` to `trainer.fit(datamodule=...)`"
            if method == "fit"
            else f"both `trainer.{method}(dataloaders=..., datamodule=...)`"
        )
        raise lightning.Misconfiguration(
            f"You cannot pass {stock}. Found {' and '.join(f'`{name}`' for name in passed)}. Pass the DataModule alone,"
            f" as in `trainer.{method}(model, datamodule=dm)`, and return all loaders from its hooks; or pass only"
            " loaders."
        )
