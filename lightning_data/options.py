"""The few choices that users can make."""

from dataclasses import dataclass, fields


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Settings for ``Trainer(data=...)``.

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
        log_wait_share: Give loggers ``data_wait_share`` after each training epoch.
    """

    threads: int = 0
    gather_predictions: bool = False
    exact_evaluation: bool = True
    fast_paths: bool = True
    resume_from_next_epoch: bool = False
    static_datasets: bool = False
    max_bad_samples: int = 0
    log_wait_share: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value, wanted = getattr(self, field.name), type(field.default)
            if type(value) is not wanted:
                raise TypeError(
                    f"`DataOptions({field.name}=...)` takes a value of type {wanted.__name__}, not {value!r}."
                )
        if self.threads < 0:
            raise ValueError(f"`DataOptions(threads={self.threads})` is negative. Use 0 for no threads.")
        if self.max_bad_samples < 0:
            raise ValueError(f"`DataOptions(max_bad_samples={self.max_bad_samples})` is negative. Use 0 to allow none.")


@dataclass(frozen=True)
class Caller:
    """The call through which the user has given us a loader, so that a message can say what to type there."""

    takes_options: str  # with a place for the options
    leaves_whole: str  # how to keep a loader from being split

    def passing(self, option: str) -> str:
        """The call with this option, such as ``Trainer(data=DataOptions(threads=4))``, in backticks."""
        return "`" + self.takes_options.format(f"DataOptions({option})") + "`"


TRAINER = Caller("Trainer(data={})", "pass `use_distributed_sampler=False`")
FABRIC = Caller("setup_dataloaders(..., data={})", "pass `use_distributed_sampler=False`")
PLAIN_LOOP = Caller("DataConnector({})", "use the loader without `prepare_dataloader`")
