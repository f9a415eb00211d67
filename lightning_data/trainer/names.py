"""Lists every private name of Lightning that we rely on, looks it up in either of its two packages, and checks it.

A test fails if this package uses a private name that is not listed. A function's name is followed by the parameters
that we count on, in order. ``_`` stands for one of any name, and ``name=`` for one that is passed by keyword.
"""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

SUPPORTED = ">=2.4,<2.7"  # the versions that have been tested

if TYPE_CHECKING:  # to a type checker, a mixin is a subclass of the class that it goes over
    from pytorch_lightning import Trainer as TrainerBase
    from pytorch_lightning.loops import _EvaluationLoop as EvaluationLoopBase
    from pytorch_lightning.loops import _FitLoop as FitLoopBase
    from pytorch_lightning.loops import _PredictionLoop as PredictionLoopBase
    from pytorch_lightning.loops import _TrainingEpochLoop as EpochLoopBase
    from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector as CheckpointsBase
    from pytorch_lightning.trainer.connectors.data_connector import _DataConnector as ConnectorBase
    from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultCollection as ResultsBase
    from pytorch_lightning.trainer.connectors.signal_connector import _SignalConnector as SignalsBase
    from pytorch_lightning.utilities import CombinedLoader as CombinedLoaderBase
else:
    TrainerBase = FitLoopBase = EpochLoopBase = EvaluationLoopBase = PredictionLoopBase = object
    CheckpointsBase = ConnectorBase = ResultsBase = SignalsBase = CombinedLoaderBase = object


class _Need(NamedTuple):
    module: str
    name: str
    members: str  # that the class must have


def _need(module: str, name: str, members: str = "") -> Any:
    """Declares an attribute of `Lightning`, which each instance replaces by the object of that name."""
    return _Need(module, name, members)


# These names exist only on instances, and are listed by the path to those from a Trainer.
_LOOP = "_combined_loader _data_fetcher _data_source"
ATTRIBUTES = {
    "": "_accelerator_connector _checkpoint_connector _data_connector _logger_connector _signal_connector",
    "_checkpoint_connector": "_loaded_checkpoint",
    "_logger_connector": "_callback_metrics",
    "fit_loop": f"{_LOOP} _combined_loader_states_to_load _last_train_dl_reload_epoch _restarting",
    "fit_loop.epoch_loop": "_batches_that_stepped _results",
    "test_loop": f"{_LOOP} _results _max_batches _logged_outputs _seen_batches_per_dataloader _stage _trainer_fn"
    " _last_val_dl_reload_epoch",
    "predict_loop": f"{_LOOP} _predictions _return_predictions",
}
# These belong to a CombinedLoader, a fetcher, a module or a strategy, or exist only during a run.
UNCHECKED = "_flattened _iterables _iterator _mode _spec _start_profiler _stop_profiler _current_fx_name _timeout"
UNCHECKED += " _train_start_time _last_val_time"
# These came with later versions, and are listed by the first that has them.
SINCE = {
    (2, 6): {
        "": "_val_check_time_interval",
        "fit_loop.epoch_loop": "_broadcast_sigterm_tensor",
        "fit_loop": "_loaded_from_state_dict _resuming_from_checkpoint",
    },
}
_CONNECTOR = "trainer.connectors.data_connector"


def _bare(entry: str) -> str:
    return entry.partition("(")[0]


def _has(owner: object, entry: str) -> bool:
    """Returns whether a module or class has the name, with the entry's parameters and only optional ones beside."""
    name, is_function, listed = entry.rstrip(")").partition("(")
    if not (hasattr(owner, name) and is_function):
        return hasattr(owner, name)
    wanted = list(filter(None, listed.split(",")))
    if isinstance(owner, type) and not isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod):
        wanted.insert(0, "_")  # self
    in_order = [each for each in wanted if not each.endswith("=")]
    try:
        signature = inspect.signature(getattr(owner, name))
        signature.bind(*in_order, **{each[:-1]: None for each in wanted if each.endswith("=")})
    except TypeError:
        return False
    named = [each.name for each in signature.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    return all(ours in ("_", theirs) for ours, theirs in zip(in_order, named, strict=False))


class Lightning:
    """Holds the classes and functions that we use of one of Lightning's two packages."""

    # A run must be opened and closed inside each rank.
    Trainer = _need("trainer.trainer", "Trainer", "_run(model,ckpt_path) _run_stage() _teardown()")
    Launcher = _need(
        "strategies.launchers.multiprocessing",
        "_MultiProcessingLauncher",
        "launch(function,trainer=) kill(signum) _wrapping_function(_,trainer,function,args,kwargs,_)",
    )
    # `prepare_data` is the first point at which ranks exist and no data hook has run.
    Connector = _need(_CONNECTOR, "_DataConnector", "prepare_data()")
    # Our state goes into checkpoints, and comes out before the loops read their counters.
    Checkpoints = _need(
        "trainer.connectors.checkpoint_connector",
        "_CheckpointConnector",
        "dump_checkpoint(weights_only) restore(_) restore_loops() restore_datamodule()"
        " _restore_modules_and_callbacks(_)",
    )
    # Signals are noted in their handlers, and acted on between steps. Launched ranks must run `on_exception` too.
    Signals = _need(
        "trainer.connectors.signal_connector",
        "_SignalConnector",
        "register_signal_handlers() _sigterm_notifier_fn(_,_) _slurm_sigusr_handler_fn(_,_)",
    )
    interrupt: Callable[[object, BaseException], None] = _need("trainer.call", "_interrupt(trainer,exception)")
    # The loops decide when loaders are built and iterated, and when an epoch ends.
    FitLoop = _need(
        "loops.fit_loop",
        "_FitLoop",
        "run() setup_data() on_advance_start() on_advance_end() done _should_reload_train_dl",
    )
    EpochLoop = _need(
        "loops.training_epoch_loop",
        "_TrainingEpochLoop",
        "run(data_fetcher) on_run_start(data_fetcher) advance(data_fetcher) on_advance_end(data_fetcher)"
        " update_lr_schedulers(interval,update_plateau_schedulers) _should_check_val_fx(data_fetcher)"
        " _build_kwargs(kwargs,batch,batch_idx) _should_check_val_epoch() _is_training_done _should_accumulate()"
        " _on_before_fetch() _on_after_fetch() _num_ready_batches_reached()",
    )
    EvaluationLoop = _need(
        "loops.evaluation_loop",
        "_EvaluationLoop",
        "setup_data() reset() on_run_start() on_run_end() _store_dataloader_outputs() _on_evaluation_end()"
        " _evaluation_step(batch,batch_idx,dataloader_idx,dataloader_iter) _should_reload_val_dl",
    )
    PredictionLoop = _need(
        "loops.prediction_loop",
        "_PredictionLoop",
        "setup_data() reset() on_run_end() _predict_step(batch,batch_idx,dataloader_idx,dataloader_iter)"
        " _store_data_for_prediction_writer(batch_idx,dataloader_idx) return_predictions",
    )
    select_fetcher: Callable[[object, object], Any] = _need("loops.utilities", "_select_data_fetcher(trainer,stage)")
    IterFetcher = _need("loops.fetchers", "_DataLoaderIterDataFetcher")
    # Exact metrics need logging muted, and the same keys on every rank.
    Results = _need(
        "trainer.connectors.logger_connector.result",
        "_ResultCollection",
        "log(fx,name,value,sync_dist_fn=,batch_size=,metric_attribute=)"
        " update_metrics(key,value,batch_size) metrics(on_step) _get_cache(result_metric,on_step)",
    )
    # We keep these rules of Lightning's.
    parse_limit: Callable[[object, float, float], float] = _need(
        _CONNECTOR, "_parse_num_batches(stage,length,limit_batches)"
    )
    check_workers: Callable[[object, object, str], None] = _need(_CONNECTOR, "_worker_check(trainer,dataloader,name)")
    is_shuffled: Callable[[object], bool] = _need(_CONNECTOR, "_is_dataloader_shuffled(dataloader)")
    seed_workers: Callable[[object, int], None] = _need(_CONNECTOR, "_auto_add_worker_init_fn(dataloader,rank)")
    call_module: Callable[[object, str], Any] = _need("trainer.call", "_call_lightning_module_hook(trainer,hook_name)")
    call_datamodule: Callable[[object, str], Any] = _need(
        "trainer.call", "_call_lightning_datamodule_hook(trainer,hook_name)"
    )
    # These are public, but are different objects in the two packages.
    CombinedLoader = _need("utilities.combined_loader", "CombinedLoader", "flattened _state_dicts()")
    Misconfiguration: type[Exception] = _need("utilities.exceptions", "MisconfigurationException")
    SIGTERMException: type[SystemExit] = _need("utilities.exceptions", "SIGTERMException")
    PossibleUserWarning: type[Warning] = _need("utilities.warnings", "PossibleUserWarning")
    warn: Callable[..., None] = _need("utilities.rank_zero", "rank_zero_warn")
    is_overridden: Callable[[str, object], bool] = _need("utilities.model_helpers", "is_overridden")
    move: Callable[[Any, Any], Any] = _need("utilities", "move_data_to_device")
    RunningStage = _need("trainer.states", "RunningStage")
    PredictionWriter = _need("callbacks", "BasePredictionWriter")
    OnExceptionCheckpoint = _need("callbacks", "OnExceptionCheckpoint")
    AccumulationScheduler = _need("callbacks", "GradientAccumulationScheduler")
    strategies = _need("", "strategies")

    def __init__(self, package: str) -> None:
        self.package = package
        self.check()

    def check(self, trainer: object = None) -> None:
        """Raises ``ImportError`` with all the names and signatures that this Lightning, or its ``trainer``, lacks."""
        missing = []
        for alias, (module, name, members) in _NEEDS.items():
            path = f"{self.package}.{module}".rstrip(".")
            try:
                found = vars(self)[alias] = getattr(owner := importlib.import_module(path), _bare(name))
            except (ImportError, AttributeError):
                missing.append(f"{path}.{name}")
            else:
                missing += [] if _has(owner, name) else [f"{path}.{name}"]
                missing += [f"{path}.{name}.{member}" for member in members.split() if not _has(found, member)]
        version = importlib.import_module(self.package).__version__
        release = tuple(map(int, version.split(".")[:2]))
        later = [item for since, names in SINCE.items() if release >= since for item in names.items()]
        for path, names in [*ATTRIBUTES.items(), *later] if trainer is not None else ():
            part = trainer
            for step in filter(None, path.split(".")):
                part = getattr(part, step, None)
            missing += [
                f"trainer.{path}.{name}".replace("..", ".") for name in names.split() if not hasattr(part, name)
            ]
        if missing:
            distribution = self.package.split(".")[0].replace("_", "-")
            raise ImportError(
                f"lightning_data needs {', '.join(missing)}, which {distribution} {version} does not have. Install a"
                f' supported version: `pip install "{distribution}{SUPPORTED}"`.'
            )

    def is_users(self, owner: object, hook: str) -> bool:
        """Returns whether the owner overrides the hook with code that is not Lightning's own."""
        if not hasattr(owner, hook) or not self.is_overridden(hook, owner):
            return False
        home = str(getattr(getattr(owner, hook), "__module__", "")).partition(".")[0]
        return home != self.package.partition(".")[0]

    def __reduce__(self) -> Any:
        return Lightning, (self.package,)


_NEEDS = {alias: need for alias, need in vars(Lightning).items() if isinstance(need, _Need)}


def listed_names() -> set[str]:
    later = (each for names in SINCE.values() for each in names.values())
    words = (*(need.members for need in _NEEDS.values()), *ATTRIBUTES.values(), *later, UNCHECKED)
    return {_bare(name) for each in words for name in each.split()}


def package_of(value: object, module: str, name: str) -> str | None:
    """Returns the package of Lightning whose class ``module.name`` the value is an instance of. It imports neither."""
    for package in ("pytorch_lightning", "lightning.pytorch"):
        if issubclass(type(value), getattr(sys.modules.get(f"{package}.{module}"), name, ())):
            return package
    return None
