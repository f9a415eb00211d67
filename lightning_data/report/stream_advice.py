"""The report's next step for a stream that the loop waits for."""

from collections.abc import Sequence

from lightning_data.report.stats import LoaderStats


def in_place_of_more_workers(by_rank: Sequence[LoaderStats]) -> str | None:
    """Returns the next step if the stream's work is divided so that more workers are not the cure."""
    if any(stats.idle_workers for stats in by_rank):
        return "split its data into more files, at least one for each worker of each rank"
    if any(stats.repeats_work for stats in by_rank):
        return "give its dataset a method shard(num_shards, index), or move its work to collate_fn"
    return None
