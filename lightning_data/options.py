"""The few choices that users can make."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Settings for ``Trainer(data=...)``, ``setup_dataloaders(data=...)`` and ``DataConnector(...)``.

    Args:
        threads: Load the samples of a batch on this many threads in each worker. For datasets that wait on storage
            and are thread-safe. Random augmentation is then no longer reproducible.
        gather_predictions: Make ``predict`` return the predictions of all ranks, in the loader's order.
        exact_evaluation: Count each sample once in validation and test. ``False`` pads ranks to equal length.
        fast_paths: Use faster ways to fetch batches and move them between processes. They give the same batches.
        resume_from_next_epoch: Skip what is left of a checkpoint's epoch, for when the data has changed since.
        static_datasets: Your word that datasets and samplers change only through ``set_epoch`` during ``fit``. Workers
            then live for the whole run, and load the next epoch and validation ahead. The batches are the same.
        max_bad_samples: How many distinct samples of an indexable loader may raise or kill their worker, over all
            ranks, before the run ends. In training others take their place, and in evaluation they are left out.
        log_wait_share: Give loggers ``data_wait_share`` after each training epoch, and every ``log_every_n_steps`` in
            a run that is not counted in epochs.
        seed_dataset_generators: Seed the random generators that datasets hold, so that workers and ranks draw
            differently and a resume is exact. ``False`` leaves them as stock Lightning does.
        auto_workers: Your word that an indexable dataset may be loaded by any number of workers, in any turn. Their
            number then follows the measured wait, starting from the loader's ``num_workers``. The batches are the same.
        skip_steps: ``{1200: 300}`` passes over the training data of 300 optimizer steps when ``global_step`` reaches
            1200. It happens once, however often the job is resumed. Only the Trainer takes it.

    Example:
        >>> trainer = Trainer(data=DataOptions(threads=16))
    """

    threads: int = 0
    gather_predictions: bool = False
    exact_evaluation: bool = True
    fast_paths: bool = True
    resume_from_next_epoch: bool = False
    static_datasets: bool = False
    max_bad_samples: int = 0
    log_wait_share: bool = True
    seed_dataset_generators: bool = True
    auto_workers: bool = False
    skip_steps: Mapping[int, int] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip_steps", _checked_skips(self.skip_steps))
        for each in fields(self):
            value, wanted = getattr(self, each.name), dict if each.name == "skip_steps" else type(each.default)
            if wanted is int and _is_integer(value):
                object.__setattr__(self, each.name, int(value))  # such as one of NumPy's
            elif type(value) is not wanted:
                raise TypeError(
                    f"`DataOptions({each.name}=...)` takes a value of type {wanted.__name__}, not {value!r}."
                )
        if self.threads < 0:
            raise ValueError(f"`DataOptions(threads={self.threads})` is negative. Use 0 for no threads.")
        if self.max_bad_samples < 0:
            raise ValueError(f"`DataOptions(max_bad_samples={self.max_bad_samples})` is negative. Use 0 to allow none.")


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _checked_skips(given: object) -> dict[int, int]:
    """Returns a copy of ``skip_steps``. A step may be a string of digits, as JSON and command lines make it."""
    if isinstance(given, Mapping):
        skips = {int(at) if isinstance(at, str) and at.isdecimal() else at: steps for at, steps in given.items()}
        if all(_is_integer(number) and number >= 0 for pair in skips.items() for number in pair):
            return {int(at): int(steps) for at, steps in skips.items()}
    raise ValueError(
        f"`DataOptions(skip_steps=...)` maps a `global_step` to the number of steps to skip there, as in"
        f" `{{1200: 300}}`. Both are whole numbers and not negative, unlike {given!r}."
    )


@dataclass(frozen=True)
class Caller:
    """The call through which the user has given us a loader, so that a message can say what to type there."""

    takes_options: str  # with a place for the options
    takes_loaders: str
    leaves_whole: str  # how to keep a loader from being split
    seeds: str  # the call that seeds torch
    has_ranks: str  # where the ranks exist

    def passing(self, option: str) -> str:
        """The call with this option, such as ``Trainer(data=DataOptions(threads=4))``, in backticks."""
        return "`" + self.takes_options.format(f"DataOptions({option})") + "`"

    def read_options(self, given: object) -> DataOptions:
        """Returns what the user has given as options, which may also be a dict of their fields."""
        options = DataOptions(**given) if isinstance(given, Mapping) else given
        if not isinstance(options, DataOptions):
            raise TypeError(
                f"`{self.takes_options.format('...')}` takes a `DataOptions`, not a `{type(given).__name__}`."
                f" Loaders go to {self.takes_loaders}."
            )
        return options


TRAINER = Caller(
    takes_options="Trainer(data={})",
    takes_loaders="`trainer.fit(model, ...)`, and so do DataModules",
    leaves_whole="pass `use_distributed_sampler=False`",
    seeds="`seed_everything(...)`",
    has_ranks="in a hook, or in a callable passed to the Trainer",
)
FABRIC = replace(
    TRAINER,
    takes_options="setup_dataloaders(..., data={})",
    takes_loaders="`setup_dataloaders`",
    has_ranks="after `fabric.launch()`",
)
PLAIN_LOOP = Caller(
    takes_options="DataConnector({})",
    takes_loaders="`prepare_dataloader`",
    leaves_whole="use the loader without `prepare_dataloader`",
    seeds="`torch.manual_seed(...)`",
    has_ranks="after `init_process_group`",
)
