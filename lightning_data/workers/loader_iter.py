"""The base of the iterators that a rank's copy of a loader hands out."""

from collections.abc import Callable
from typing import Any

from torch.autograd.profiler import record_function
from torch.utils.data import DataLoader

from lightning_data.report.long_waits import Awaited
from lightning_data.workers.config import Delivery, LoaderPass, WorkerConfig
from lightning_data.workers.lifetime import Lifetime, choose_lifetime
from lightning_data.workers.server import RequestsOf, Server
from lightning_data.workers.torch_names import ITERATOR_SETTINGS, MAKE_ITERATOR, LoaderIterator, profiler_enabled


class RankLoaderIter(LoaderIterator):
    """Stands in for torch's iterator, and serves pass after pass from a `Server`.

    A pass begins with `start`, or else when its first batch is asked for. With ``static``, the iterator may keep its
    workers and load ahead.
    """

    def __init__(
        self, loader: DataLoader[Any], config: WorkerConfig, next_pass: Callable[[], LoaderPass], static: bool = False
    ) -> None:
        # The loader may hold this iterator, and a cycle would keep workers alive. So this keeps only its settings.
        self._loader = DataLoader.__new__(DataLoader)
        vars(self._loader).update({k: v for k, v in vars(loader).items() if not isinstance(v, LoaderIterator)})
        vars(self._loader).pop(MAKE_ITERATOR, None)
        self._config, self._next_pass, self._static = config, next_pass, static
        self.lifetime = choose_lifetime(loader, config.reuses_one_iterator, static)
        self._loader_pass = LoaderPass()
        self._due = True  # a new pass begins with the next batch
        self._num_yielded = 0
        self._failure: Exception | None = None
        self._server, self._requests_of = self._assemble()

    def _assemble(self) -> tuple[Server, RequestsOf]:
        """Returns the server, and the function that gives a pass's requests. Neither may refer to this iterator."""
        raise NotImplementedError

    def start(self) -> None:
        self._due, self._num_yielded, self._failure = False, 0, None
        try:
            if self._config.feed is not None:
                self._config.feed.collect(wait=True)  # so that new workers find the last pass's slabs free
            self._loader_pass = self._next_pass()
            self._server.begin(self._loader_pass, self._requests_of(self._loader_pass))
        except Exception as error:
            self._failure = error  # the first batch raises it, since XLA's wrapper waits for ever if `iter` does

    def leave(self, loader_pass: LoaderPass) -> None:
        """Lets workers that stay give up what they have loaded ahead, unless the next epoch goes on with that."""
        if self._failure is not None:  # its traceback holds the loop's loader
            self._failure, self._due = None, True
        if loader_pass is self._loader_pass and not self._config.reuses_one_iterator:
            self._server.leave_pass()

    def rewind(self) -> None:
        """Makes the next batch the first of a new pass."""
        self._due = True

    def __next__(self) -> Any:
        try:
            result = self._labelled_next() if profiler_enabled() else self._next()
        except StopIteration:
            raise
        except Exception as error:
            # Only a wrapper can swallow it. Otherwise its traceback would keep the loop's loader alive for nothing.
            if not self._loader_pass.results.for_step:
                self._loader_pass.results.error = error
            raise
        delivery = result if type(result) is Delivery else Delivery(result)
        if (feed := self._config.feed) is not None:
            feed.collect()
            if not self._loader_pass.results.for_step:
                delivery = delivery._replace(batch=feed.for_user(delivery.batch))
        self._num_yielded += 1
        self._loader_pass.results.add(delivery)
        return delivery.batch

    def _labelled_next(self) -> Any:
        kind = "_MultiProcessingDataLoaderIter" if self._loader.num_workers else "_SingleProcessDataLoaderIter"
        with record_function(f"enumerate(DataLoader)#{kind}.__next__"):  # torch's label, which trace viewers look for
            return self._next()

    def _next(self) -> Any:
        while True:
            if self._due:
                self.start()
            if self._failure is not None:
                raise self._failure
            try:
                return self._server.take()[1]
            except StopIteration:
                if self.lifetime is Lifetime.ONE_PASS:
                    self._server.stop()
                if not (self._config.endless and self._num_yielded):
                    raise
                self._due = True

    def waiting_for(self) -> Awaited:
        """Names the batch that comes next, and shows where its worker is. Another thread may call it."""
        return Awaited(self._next_batch_name(), self._server.where_stuck())

    def _next_batch_name(self) -> str:
        return f"batch {self._num_yielded}"

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Begins another pass. ``DataLoader.__iter__`` calls it by this name for persistent workers."""
        self.start()

    def _shutdown_workers(self) -> None:
        """Stops the workers. Lightning and DataLoader subclasses call it by this name."""
        self._server.stop()
        self._due = True

    @property
    def _workers(self) -> list[Any]:
        return self._server.processes()

    def __getattr__(self, name: str) -> Any:
        """Gives the loader's settings under the names that they have on torch's iterator."""
        if name not in ITERATOR_SETTINGS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name if hasattr(DataLoader, name) else name.removeprefix("_"))

    def __len__(self) -> int:
        return len(self._loader)

    def __reduce__(self) -> Any:
        return type(self), (self._loader, self._config, self._next_pass, self._static)
