"""The private names of Lightning that we rely on, looked up in either of its two packages."""

import importlib
from typing import Any

SUPPORTED = ">=2.6.0,<2.7"

# Name here: module, name there, and the members that we override or call. Each group's reason stands above it.
_NEEDS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    # A run must be opened and closed inside each rank.
    "Trainer": ("trainer.trainer", "Trainer", ("_run", "_run_stage")),
    "Launcher": ("strategies.launchers.multiprocessing", "_MultiProcessingLauncher", ("launch", "_wrapping_function")),
    # The first point at which ranks exist and no data hook has run.
    "Connector": ("trainer.connectors.data_connector", "_DataConnector", ("prepare_data",)),
    # Our state goes into checkpoints, and comes out before the loops read their counters.
    "Checkpoints": (
        "trainer.connectors.checkpoint_connector",
        "_CheckpointConnector",
        ("dump_checkpoint", "restore", "restore_loops", "_restore_modules_and_callbacks"),
    ),
    # The loops decide when loaders are built and iterated, and when an epoch ends.
    "FitLoop": (
        "loops.fit_loop",
        "_FitLoop",
        ("setup_data", "on_advance_start", "on_advance_end", "done", "_should_reload_train_dl"),
    ),
    "EpochLoop": (
        "loops.training_epoch_loop",
        "_TrainingEpochLoop",
        ("on_run_start", "advance", "on_advance_end", "update_lr_schedulers", "_should_check_val_fx")
        + ("_build_kwargs", "_should_check_val_epoch", "_should_accumulate", "_on_before_fetch", "_on_after_fetch"),
    ),
    "EvaluationLoop": (
        "loops.evaluation_loop",
        "_EvaluationLoop",
        ("setup_data", "reset", "on_run_start", "on_run_end", "_evaluation_step", "_store_dataloader_outputs")
        + ("_on_evaluation_end", "_should_reload_val_dl"),
    ),
    "PredictionLoop": (
        "loops.prediction_loop",
        "_PredictionLoop",
        ("setup_data", "reset", "return_predictions", "_predict_step", "_store_data_for_prediction_writer"),
    ),
    "select_fetcher": ("loops.utilities", "_select_data_fetcher", ()),
    "IterFetcher": ("loops.fetchers", "_DataLoaderIterDataFetcher", ()),
    # Exact metrics need logging muted, and the same keys on every rank.
    "Results": (
        "trainer.connectors.logger_connector.result",
        "_ResultCollection",
        ("log", "update_metrics", "metrics"),
    ),
    # Lightning's own rules, which we keep.
    "parse_limit": ("trainer.connectors.data_connector", "_parse_num_batches", ()),
    "check_workers": ("trainer.connectors.data_connector", "_worker_check", ()),
    "is_shuffled": ("trainer.connectors.data_connector", "_is_dataloader_shuffled", ()),
    "seed_workers": ("trainer.connectors.data_connector", "_auto_add_worker_init_fn", ()),
    "call_module": ("trainer.call", "_call_lightning_module_hook", ()),
    "call_datamodule": ("trainer.call", "_call_lightning_datamodule_hook", ()),
    # Public, but different objects in the two packages.
    "CombinedLoader": ("utilities.combined_loader", "CombinedLoader", ("flattened", "_state_dicts")),
    "Misconfiguration": ("utilities.exceptions", "MisconfigurationException", ()),
    "PossibleUserWarning": ("utilities.warnings", "PossibleUserWarning", ()),
    "warn": ("utilities.rank_zero", "rank_zero_warn", ()),
    "is_overridden": ("utilities.model_helpers", "is_overridden", ()),
    "move": ("utilities", "move_data_to_device", ()),
    "RunningStage": ("trainer.states", "RunningStage", ()),
    "Checkpoint": ("callbacks", "Checkpoint", ()),
    "PredictionWriter": ("callbacks", "BasePredictionWriter", ()),
    "strategies": ("", "strategies", ()),
}


class Api:
    """Attributes are the names above."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.check()

    def check(self) -> None:
        missing = []
        for alias, (module, name, members) in _NEEDS.items():
            path = f"{self.package}.{module}".rstrip(".")
            try:
                found = vars(self)[alias] = getattr(importlib.import_module(path), name)
            except (ImportError, AttributeError):
                missing.append(f"{path}.{name}")
            else:
                missing += [f"{path}.{name}.{member}" for member in members if not hasattr(found, member)]
        if missing:
            version = importlib.import_module(self.package).__version__
            distribution = self.package.split(".")[0].replace("_", "-")
            raise ImportError(
                f"lightning_data needs {', '.join(missing)}, which {distribution} {version} does not have. Install a"
                f' supported version: `pip install "{distribution}{SUPPORTED}"`.'
            )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def is_instance_in_either(value: object, name: str) -> str | None:
    """The package whose class of this name ``value`` is an instance of."""
    for kind in type(value).__mro__:
        for package in ("pytorch_lightning", "lightning.pytorch"):
            if kind.__name__ == name and kind.__module__.startswith(f"{package}."):
                return package
    return None
