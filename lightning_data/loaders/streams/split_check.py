"""Checks, as its batches pass, whether a stream is split."""

from typing import Any

from lightning_data.loaders.context import Context
from lightning_data.loaders.streams import hugging_face, webdataset
from lightning_data.loaders.streams.item_notes import ItemDigests, compare, differing_windows
from lightning_data.loaders.streams.splitter import Splitter
from lightning_data.objects.fingerprint import fingerprint, has_unread_parts
from lightning_data.objects.parts import datasets_in
from lightning_data.randomness.global_rng import SeededRng
from lightning_data.ranks.base import Ranks
from lightning_data.report.stats import Split

_WRAP = (
    "Split the stream: pass `lightning_data.shard(dataset)` in its place, to the `DataLoader` or to the library that"
    " builds the loader."
)
_NO_ACCESS = "If a library makes the stream too, look for its setting that splits the data, or"
_NOT_CHECKED = (
    "Its split was not checked in full, since its data holds objects whose contents cannot be read. Let it yield"
    " tensors, arrays, numbers or strings, also in containers or attributes."
)


class SplitCheck:
    """Compares what ranks and workers read, and warns or raises. It compares first batches in one pass only."""

    def __init__(self, context: Context, splitters: list[Splitter], workers: int, needed: bool = True) -> None:
        self._context, self._splitters, self._workers = context, splitters, workers
        self._ranks_due = needed and context.replicas > 1
        self._digests: list[int] = []
        self.same_on_all_ranks = False

    def warn_unsplit(self, finding: str) -> None:
        context, self.same_on_all_ranks, self._ranks_due = self._context, True, False
        context.stats.split = Split.SAME
        context.warn(
            "unsplit",
            f"{finding}, so each sample of {context.name} is used {context.replicas} times per epoch. {_WRAP}"
            " Wrap any other iterable in the same way. One that splits itself must be built where ranks exist:"
            f" {context.caller.has_ranks}. {_NO_ACCESS} use one device.",
        )

    def compare_file_orders(self) -> None:
        """Makes sure that all readers have the same list of files for a library to split. A collective."""
        for splitter in self._splitters if self._context.ranks.size > 1 else ():
            for inner in filter(hugging_face.is_stream, datasets_in(splitter.source)[:-1]):
                hugging_face.agree_on_order(inner, self._context)
        streams = datasets_in(*(splitter.stream() for splitter in self._splitters))
        pipelines = list(filter(webdataset.is_pipeline, streams))
        if not self._splitters or self._context.replicas * max(self._workers, 1) == 1:
            return
        orders = []
        for reader in (0, 1):  # twice, under other seeds, as for two workers
            with SeededRng(reader if any(splitter.is_native for splitter in self._splitters) else 0):
                orders.append(tuple(map(webdataset.archive_order, pipelines)))
        if len({order for both in self._context.ranks.gather(orders) for order in both}) > 1:
            raise RuntimeError(
                f"The webdataset pipeline in {self._context.name} gives each rank or worker another order of archives"
                " before it splits them, so some would be read twice and others not at all. Shuffle with"
                " `wds.detshuffle(seed=...)` and one seed for all ranks, or move the shuffle after `split_by_worker`."
                " If a stage of your own splits over ranks, put `wds.split_by_node` in its place."
            )

    def first_batch(self, ranks: Ranks, data: list[Any]) -> bool:
        """Compares the ranks' first batch, which ``data`` has if any. Returns whether to read anew. A collective."""
        if not self._ranks_due or ranks.size == 1:
            return False
        self._ranks_due = False
        digest = fingerprint(data[0]) if data and not self._splitters else None
        replicas = self._of_replicas(ranks, (digest, [each.notes.first() for each in self._splitters if each.notes]))
        if len(replicas) < 2:
            return False
        if self._splitters:
            by_source = zip(*(seen for _, seen in replicas), strict=False)
            changed = [self._check_source(*each) for each in zip(self._splitters, by_source, strict=False)]
            self._note_unread_items()
            return any(changed)
        if digest is not None and all(each == digest for each, _ in replicas):
            if self._counts_as_equal(digest, data[0]):
                self.warn_unsplit("All ranks got the same first batch")
            elif not self.same_on_all_ranks:
                self._context.stats.split = Split.UNCHECKED
        return False

    def _counts_as_equal(self, digest: int, data: Any) -> bool:
        """Returns whether batches that share this digest were seen to be equal. Notes it if they were read in part."""
        if has_unread_parts(data):
            self._context.stats.notes["unchecked split"] = _NOT_CHECKED
        return digest != fingerprint([])

    def _note_unread_items(self) -> None:
        if any(each.notes.has_unread_parts for each in self._splitters if each.notes):
            self._context.stats.notes["unchecked split"] = _NOT_CHECKED

    def _of_replicas(self, ranks: Ranks, value: Any) -> list[Any]:
        return list(dict(ranks.gather((self._context.rank, value))).values())

    def _check_source(self, splitter: Splitter, seen: tuple[ItemDigests, ...]) -> bool:
        verdict, name = compare(list(seen)), self._context.name
        if verdict == "different":
            splitter.leave_ranks_alone()
            self._context.stats.split = Split.UNKNOWN
            self._context.warn(
                "source",
                f"The stream in {name} already gives each rank other items, so it is not split over ranks again and is"
                " read anew. If it cannot start over, its first items are lost: remove the wrapper. If it does not"
                " split itself, it shuffles with an unseeded generator and samples will repeat: shuffle with `random`,"
                " `numpy.random` or `torch`, or with a generator kept as an attribute.",
            )
        elif verdict == "partly":
            self._context.warn(
                "source",
                f"The items of the stream in {name} agree between ranks in some fields only. It is split as one stream"
                " with random augmentation. If it already splits itself over ranks, samples are lost: remove the"
                " wrapper.",
            )
        return verdict == "different"

    def later_items(self, ranks: Ranks) -> None:
        """Warns if the ranks' sources have come to differ since their first items. A collective."""
        if not self._splitters or ranks.size == 1:
            return
        self._note_unread_items()
        own = {
            (number, start): items
            for number, each in enumerate(self._splitters)
            if each.notes and each.deals_items and self._context.replicas > 1
            for start, items in {0: each.notes.first(), **each.notes.later()}.items()
        }
        for _, start in differing_windows(own, ranks):
            self._context.warn(
                "diverged",
                f"The stream in {self._context.name} gave all ranks the same items at first, and gives them"
                f" different ones near item {start}, so samples are repeated or missed. Make it the same on"
                " every rank: sort its files, seed its shuffling, and do not skip items on one rank alone.",
            )

    def workers(self, number: int, data: Any) -> None:
        """Takes the first two batches, which are equal if each worker reads the whole stream, and warns of that."""
        context = self._context
        if self._workers < 2:
            return
        if self._splitters:
            self._note_unread_items()
            if number and any(map(_workers_disagree, self._splitters)):  # in each pass, as workers may persist
                context.warn(
                    "workers",
                    f"The workers of {context.name} may repeat or miss samples. Either its stream reads `num_workers`"
                    " from `get_worker_info()` without splitting by it, or it gives each worker another order. Let it"
                    " split over workers, or give it one order for all: do not seed by worker, time or process, and do"
                    " not let persistent workers go on from where each was when an epoch was cut short.",
                )
        elif len(self._digests) == number:
            self._digests.append(fingerprint(data))
            if number and self._digests[0] == self._digests[1] and self._counts_as_equal(self._digests[1], data):
                context.stats.workers_repeat = True
                context.warn(
                    "unsplit",
                    f"The first two workers of {context.name} gave the same batch, so each sample is used"
                    f" {self._workers} times per epoch. {_WRAP} {_NO_ACCESS} set `num_workers` to 0 or 1.",
                )


def _workers_disagree(splitter: Splitter) -> bool:
    """Returns whether two workers read the same although the source seems to split, or the reverse."""
    notes = splitter.notes
    if notes is None or min(len(notes.first(0)), len(notes.first(1))) < 2:
        return False
    verdict = compare([notes.first(0), notes.first(1)])
    if notes.splits_itself:
        return verdict == "same" and not notes.has_unread_parts
    return verdict == "different"
