"""Workers that go on with the next pass's first batches when they have loaded this one's last.

The next pass is a guess. What was loaded for it is used only if that pass then begins with the very same requests.
"""

from collections.abc import Iterator
from itertools import chain, islice

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.workers.config import Delivery, FetchRequest, LoaderPass
from lightning_data.workers.indexed import IndexedLoaderIter
from lightning_data.workers.processes.pool import WorkerDiedError


class AheadLoaderIter(IndexedLoaderIter):
    _guessed = 0  # of the requests that are out, the last
    _rest: Iterator[FetchRequest] = iter(())  # of this pass

    def _begin_pass(self) -> None:
        """A sampler of the user's, whose order is not guessed, is asked as far as it would be without us."""
        out, guessed, self._guessed = self._requests.out, self._guessed, 0
        requests = self._limited(self._pass, self._pass.most if self._pass.guess_next else None)
        head = list(islice(requests, guessed))
        if self._inner is not None and 0 < guessed == len(out) == len(head) and all(map(_same, head, out)):
            self._follow(requests)
            self._inner.go_on(self._requests.following())
        else:
            self._rest = chain(head, requests)
            super()._begin_pass()

    def _begin_requests(self) -> None:
        self._follow(self._rest)
        self._requests.out.clear()

    def _limited(self, link: LoaderPass, most: int | None) -> Iterator[FetchRequest]:
        return islice(self._with_settings(self._requests_of(link), link), most)

    def _follow(self, requests: Iterator[FetchRequest]) -> None:
        self._rest = requests
        self._requests.source = chain(requests, self._guess(self._pass))

    def _guess(self, link: LoaderPass) -> Iterator[FetchRequest]:
        if link.guess_next is not None:
            following = link.guess_next()
            self._inner.next_goes_to_first_worker()
            for request in self._limited(following, link.most):
                self._guessed += 1
                yield request

    def _take(self) -> Delivery | None:
        if self._guessed and self._guessed == len(self._requests.out):
            raise StopIteration
        return super()._take()

    def _recover(self, death: WorkerDiedError) -> tuple[int, str]:
        """New workers get nothing of the next pass: it may be what killed these."""
        for _ in range(self._guessed):
            self._requests.out.pop()
        self._guessed, self._requests.source = 0, self._rest
        return super()._recover(death)


def _same(first: FetchRequest, second: FetchRequest) -> bool:
    alike = (first.seed, first.number, first.settings) == (second.seed, second.number, second.settings)
    return alike and fingerprint(first.indices) == fingerprint(second.indices)
