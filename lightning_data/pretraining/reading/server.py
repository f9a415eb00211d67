"""The rank's copy of a loader over files, and the server that follows each of its readers' states."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_data.loaders.rank_copy import RankCopy
from lightning_data.pretraining.files.events import REST
from lightning_data.pretraining.reading.fetcher import FilesFetcher, Findings
from lightning_data.pretraining.reading.stages import stages_of
from lightning_data.workers.bad_samples.replacing import Repair
from lightning_data.workers.config import Delivery, FetchRequest, LoaderPass, ReaderStates, WorkerConfig
from lightning_data.workers.fetchers import ENDED, PASSED, Dropped
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.pool_server import PoolServer
from lightning_data.workers.processes.deaths import WorkerDiedError
from lightning_data.workers.server import (
    InlineServer,
    ReplaceDeadWorkers,
    RequestsOf,
    Server,
    ServerWrapper,
)
from lightning_data.workers.streamed import stream_requests


class FilesCopy(RankCopy):
    def _new_iterator(self, static: bool = False) -> RankLoaderIter:
        return FilesLoaderIter(self.loader, self.config, self.passes.take, static)


class FilesLoaderIter(RankLoaderIter):
    def _assemble(self) -> tuple[Server, RequestsOf]:
        loader, config, root = self._loader, self._config, stages_of(self._loader.dataset)
        assert root is not None
        make_fetcher = partial(
            FilesFetcher,
            config.name,
            loader.dataset,
            loader.collate_fn,
            draws=config.draws,
            root=root,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            max_bad_samples=config.options.max_bad_samples,
            advice=config.bad_samples_advice,
        )
        if not loader.num_workers:
            return ReadFiles(InlineServer(loader, make_fetcher, config), config), stream_requests
        server = ReadFiles(PoolServer(loader, make_fetcher, config, self.lifetime), config)
        return ReplaceDeadWorkers(server, config), stream_requests


class ReadFiles(ServerWrapper):
    """Asks the readers in turn, and passes over those that have ended. Its results are `Delivery`s.

    After a worker's death, new workers go on from the latest states.
    """

    def __init__(self, inner: Server, config: WorkerConfig) -> None:
        super().__init__(inner)
        self._config = config

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        assert loader_pass.settings.readers is not None
        self._loader_pass, self._states = loader_pass, loader_pass.settings.readers
        self._reading, self._delivered = set(range(len(self._states.workers))), 0
        self.inner.begin(loader_pass, requests)

    def take(self) -> tuple[FetchRequest, Any]:
        try:
            return self._read()
        except WorkerDiedError as death:
            death.request, death.where = None, f" before batch {self._delivered} of the stream"
            again = replace(self._loader_pass, settings=self._loader_pass.settings._replace(readers=self._states))
            self.inner.begin(again, stream_requests(again))
            raise

    def _read(self) -> tuple[FetchRequest, Delivery]:
        while self._reading:
            request, (samples, batch, changes, sources, findings) = self.inner.take()
            workers = list(self._states.workers)
            if (worker := request.number % len(workers)) not in self._reading or samples == PASSED:
                continue
            if findings is not None:
                self._act_on(findings)
            if samples == ENDED or isinstance(batch, Dropped):  # the state stays, so other readers could take those
                self._reading.discard(worker)
                self._loader_pass.results.dropped += samples
                continue
            workers[worker] = {key: {**own, **changes.get(key, {})} for key, own in workers[worker].items()}
            self._states = ReaderStates(tuple(workers), (worker + 1) % len(workers))
            self._delivered += 1
            return request, Delivery(batch, samples, sources=sources, readers=self._states)
        raise StopIteration

    def _act_on(self, findings: Findings) -> None:
        for message in findings.warnings:
            warnings.warn(f"In {self._config.name}: {message}", stacklevel=1)
        stats = self._config.stats
        for names in findings.repeating:
            files = " of the source ".join(["the files", *map(repr, names[::-1])])
            stats.notes[f"passes {names}"] = (
                f"Some workers have finished their part of {files} and begun another pass, so items come again."
            )
        stats.dropped += len(findings.left_out) - findings.left_out.count(REST)
        if REST in findings.left_out:
            stats.dropped_exact = False
        if findings.bad and self._config.bad_samples is not None:
            self._config.bad_samples.add(Repair(findings.bad))
        compare_first_items(self._loader_pass.results.first_items, findings.first_items, self._config.name)


def compare_first_items(known: dict[str, int], new: dict[str, int], loader: str) -> None:
    """Raises if a file that readers share has begun differently for two of them. Adds the new digests to the known."""
    for name, digest in new.items():
        if known.setdefault(name, digest) != digest:
            raise RuntimeError(
                f"Several readers of {loader} share the file {name}, and `read` gives them different items, so some"
                " would be repeated and others missed. Let `read` yield the same each time, and leave shuffling to"
                " `shuffle=True` and other random draws to `transform`."
            )
