"""Lets workers go on with the next pass's first batches when they have loaded this one's last."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.workers.config import FetchRequest, LoaderPass
from lightning_data.workers.pool_server import PoolServer
from lightning_data.workers.processes.deaths import WorkerDiedError
from lightning_data.workers.server import RequestsOf, ServerWrapper


class LoadAhead(ServerWrapper):
    """Guesses the next pass, and uses what was loaded for it only if it then begins with the very same requests."""

    inner: PoolServer

    def __init__(self, inner: PoolServer, requests_of: RequestsOf) -> None:
        super().__init__(inner)
        self._requests_of = requests_of
        self._guessed: list[FetchRequest] = []  # the last of the pending requests

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        guessed, self._guessed = self._guessed, []
        if loader_pass.guess_next is not None:  # any other sampler is asked as far as torch would ask it
            requests = islice(requests, loader_pass.most)
        head = list(islice(requests, len(guessed)))
        right = 0 < len(guessed) == len(self.pending) == len(head) and all(map(_same, head, guessed))
        self._loader_pass, self._rest = loader_pass, requests if right else chain(head, requests)
        with_next = chain(self._rest, _guess(loader_pass, self._requests_of, self._guessed))
        if right:
            self.inner.go_on(loader_pass, with_next)
        else:
            self.inner.begin(loader_pass, with_next)

    def take(self) -> tuple[FetchRequest, Any]:
        if self._guessed and len(self._guessed) == len(self.pending):
            raise StopIteration
        try:
            return self.inner.take()
        except WorkerDiedError as death:
            while self._guessed:  # new workers get nothing of the next pass, since it may be what killed these
                self.pending.pop()
                if self._guessed.pop() is death.request:
                    death.request = None
            self.inner.go_on(self._loader_pass, self._rest)
            raise


def _guess(loader_pass: LoaderPass, requests_of: RequestsOf, guessed: list[FetchRequest]) -> Iterator[FetchRequest]:
    """Yields the requests of the pass after ``loader_pass``, and adds each to ``guessed``."""
    if loader_pass.guess_next is not None:
        for request in islice(requests_of(loader_pass.guess_next()), loader_pass.most):
            guessed.append(request)
            yield request


def _same(first: FetchRequest, second: FetchRequest) -> bool:
    alike = (first.seed, first.number, first.settings) == (second.seed, second.number, second.settings)
    return alike and fingerprint(first.indices) == fingerprint(second.indices)
