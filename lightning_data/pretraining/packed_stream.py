"""The stream that `pack` returns for a stream of documents."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from lightning_data.objects.parts import follows_epochs, has_state
from lightning_data.objects.stream_stage import StreamStage
from lightning_data.objects.text import from_text, to_text
from lightning_data.pretraining.packer import Packer, Row, packer_state
from lightning_data.workers.stream_states import forget_loads, with_counts_reset, without_counts


class RowSettings(NamedTuple):
    length: int
    split: bool
    pad_value: int

    def packer(self, state: Mapping[str, bytes], warn: Callable[[str], None]) -> Packer:
        return Packer(self.length, self.split, self.pad_value, state, warn)


def packed_stream(documents: Iterable[Any], settings: RowSettings) -> "PackedStream":
    return (StatefulPackedStream if has_state(documents) else PackedStream)(documents, settings)


class PackedStream(IterableDataset[Row], StreamStage):
    _packer: Packer | None = None  # of the latest iteration
    _loaded: Packer | None = None  # with which the next iteration goes on
    _skipped: Packer | None = None  # the latest that went on without the source, which so kept its loaded state

    def __init__(self, documents: Iterable[Any], settings: RowSettings) -> None:
        self.documents: Any = documents
        self.settings = settings

    def _source_streams(self) -> Sequence[Any]:
        return [self.documents]

    def _split_with(self, shard: Callable[[Any], Any]) -> "PackedStream":
        return packed_stream(shard(self.documents), self.settings)

    def set_epoch(self, epoch: int) -> None:
        if follows_epochs(self.documents):
            self.documents.set_epoch(epoch)

    def __iter__(self) -> Iterator[Row]:
        was_skipped, self._skipped = self._skipped is not None and self._loaded is None, None
        self._packer, self._loaded = self._loaded or self.settings.packer(packer_state(), warnings.warn), None
        if self._packer.source_ended:  # it may have rewound itself, while its last documents still wait
            self._skipped = self._packer
            return self._rows(self._packer, iter(()))
        return self._rows(self._packer, self._next_pass() if was_skipped else iter(self.documents))

    def _next_pass(self) -> Iterator[Any]:
        """Yields the documents of a source whose loaded state is at its end, so that it may first give none."""
        forget_loads(self.documents)
        documents = iter(self.documents)
        first = list(islice(documents, 1))
        yield from chain(first, documents) if first else self.documents

    def _rows(self, packer: Packer, documents: Iterator[Any]) -> Iterator[Row]:
        yield from packer.rows(documents)
        packer.source_ended = get_worker_info() is not None  # other workers may go on, and this one be restored


class StatefulPackedStream(PackedStream):
    """Packs a source that has a state, and adds the tokens that are waiting for a row."""

    def state_dict(self) -> dict[str, Any]:
        packer = self._loaded or self._packer
        own = packer and {key: to_text(value) for key, value in packer.state().items()}
        return {"packed": self.documents.state_dict(), "packer": own, "ended": bool(packer and packer.source_ended)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.documents.load_state_dict(state["packed"])
        own = {key: from_text(value) for key, value in state["packer"].items()} if state["packer"] else packer_state()
        self._loaded = self.settings.packer(own, warnings.warn)
        self._loaded.source_ended = state["ended"]

    def _is_own_state(self, state: Any) -> bool:
        return isinstance(state, dict) and state.keys() >= {"packed", "packer"}

    def _without_counts(self, state: Any) -> Any:
        return without_counts(self.documents, state["packed"])

    def _with_counts_reset(self, state: Any) -> Any:
        return {"packed": with_counts_reset(self.documents, state["packed"]), "packer": None, "ended": False}

    def _forget_loaded_counts(self) -> None:
        if self._loaded is not None:
            self._packer = self._loaded = None
