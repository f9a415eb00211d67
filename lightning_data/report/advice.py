"""Names the step that would shorten a loader's wait, from whether its samples were seen to compute or to wait."""

from lightning_data.options import DataOptions
from lightning_data.report.cores import share_of_cores
from lightning_data.report.stats import Limit, LoaderStats

_AUTO = "set DataOptions(auto_workers=True)"
_THREADS = "DataOptions(threads=16) if the dataset is thread-safe and its random draws need not repeat on a resume"
_CACHE = "wrap what decodes them in cache()"


def advice_for_wait(stats: LoaderStats, options: DataOptions, local_ranks: int, for_stream: str | None) -> str | None:
    """Returns the advice for a loader whose wait is long, or None if nothing is known to help."""
    if stats.starting > stats.waited / 2:  # more workers or threads would not help
        cures = stats.passes > 1 and not options.static_datasets
        return "if the data changes only through set_epoch, set DataOptions(static_datasets=True)" if cures else None
    if for_stream is not None:
        return for_stream
    if stats.limit is Limit.CONNECTION:
        return "give each loader num_workers=1, so that only workers open connections"
    cores = share_of_cores(local_ranks)
    if stats.stream and not stats.sharded and stats.workers < 2 and (cores > 1 or not stats.computes):
        return "raise num_workers, and wrap its dataset in shard() unless that splits itself"
    if not stats.loading:  # it runs its workers by itself
        return f"raise num_workers, up to {cores}" if stats.workers < cores else None
    if stats.computes:
        cure = _cure_for_computing(stats, options, cores)
        return cure and f"samples compute: {cure}"
    cure = _cure_for_waiting(stats, options)
    return cure and f"samples wait: {cure}"


def _cure_for_computing(stats: LoaderStats, options: DataOptions, cores: int) -> str | None:
    if options.auto_workers and stats.tunable:
        if stats.limit is None:  # it has had no time to add workers yet
            return None
    elif max(stats.workers, 1) < cores:
        return _AUTO if stats.tunable else f"raise num_workers, up to {cores}"
    return _CACHE if _may_cache(stats) else None


def _cure_for_waiting(stats: LoaderStats, options: DataOptions) -> str | None:
    threads = stats.threadable and not options.threads
    if not stats.tunable:
        return f"raise num_workers, or set {_THREADS}" if threads else "raise num_workers"
    if not options.auto_workers:
        return f"{_AUTO}, or {_THREADS}" if threads else _AUTO
    if threads and stats.limit in (Limit.MEMORY, Limit.COUNT):
        return f"set {_THREADS}"
    return "wrap what reads them in cache()" if stats.limit is not None and _may_cache(stats) else None


def _may_cache(stats: LoaderStats) -> bool:
    return stats.cacheable and not stats.caches


def notes_on_options(stats: LoaderStats, options: DataOptions) -> list[str]:
    """Returns a sentence for each option that has not helped this loader."""
    notes = []
    if options.auto_workers and stats.stream:
        notes.append("auto_workers leaves a stream's workers as they are")
    if options.threads and stats.stream:
        notes.append("threads do not apply to a stream")
    if options.threads and stats.threadable and stats.computes:
        notes.append("its samples compute, so threads help only while a core is free and the GIL is released")
    return notes
