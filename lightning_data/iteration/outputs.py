"""`gather_outputs`: joins what all ranks' evaluation steps have made, with each sample's row once and in order."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from itertools import product
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.objects.containers import children, rebuilt
from lightning_data.objects.pickling import CopyingPickler, UnpicklableError
from lightning_data.order.rows import PADDING, Rows, in_a_run
from lightning_data.ranks.base import Ranks
from lightning_data.workers.errors import plain_index

Columns = dict[str, Any]  # by a path such as "['boxes'][0]", a tensor, an array or a list, with a row for each sample


class OutputsError(ValueError):
    """The outputs do not fit the steps of the evaluation."""


class _Part(NamedTuple):
    """What one rank contributes."""

    form: Any  # an entry with its path in place of each column; None if the rank had no step
    columns: Columns
    keys: Any  # the step and the place of each row
    indices: list[str]  # of each row's sample, where a sampler of the user's may have repeated some


class StepLog:
    """The samples that each step of one evaluation pass has had of one loader, on this rank."""

    def __init__(self, loader: PreparedLoader) -> None:
        self._loader = loader
        self._steps: list[tuple[Rows | None, bool]] = []

    def add(self, rows: Rows | None, replay: bool) -> None:
        self._steps.append((rows, replay))

    def gather(self, outputs: Any, ranks: Ranks) -> Any:
        """Returns one entry with all ranks' rows. A collective; a mistake on one rank raises on all."""
        context = self._loader.context
        try:
            part = self._own_part(outputs)
            own: bytes | str = CopyingPickler.dumps(part)
        except (OutputsError, UnpicklableError) as error:
            own = f"on rank {ranks.rank}, {error}"
        gathered = ranks.gather((context.rank, own))
        try:
            for _, each in gathered:
                if isinstance(each, str):
                    raise OutputsError(each)
            replicas: list[Any] = list(dict(gathered).values())  # ranks that share a model count once
            return _merged([pickle.loads(each) for each in replicas[: 1 if self._loader.same_on_all_ranks else None]])
        except OutputsError as error:
            raise ValueError(f"Cannot gather the outputs of {context.name}: {error}.") from None

    def _paired(self, outputs: Any) -> list[tuple[Rows | None, Any]]:
        """Pairs each entry with its step. The entries of replayed steps may be missing, as from ``predict``."""
        if self._loader.members:
            raise OutputsError("it is a nested or subclassed `CombinedLoader`. Pass its loaders in a plain list")
        if not isinstance(outputs, Sequence):
            raise OutputsError(f"`outputs` is a `{type(outputs).__name__}`. Pass a list with an entry for each step")
        real = [step for step in self._steps if not step[1]]
        if len(outputs) not in (len(self._steps), len(real)):
            raise OutputsError(
                f"`outputs` has {len(outputs)} entries, and the latest pass had {len(self._steps)} steps. Append one"
                " entry in each step, keep a list for each loader, and clear it after each pass"
            )
        steps = real if len(outputs) == len(real) else self._steps
        return [(rows, entry) for (rows, _), entry in zip(steps, outputs, strict=True)]

    def _own_part(self, outputs: Any) -> _Part:
        form, entries, keys, indices = None, [], [np.empty((0, 2), np.int64)], list[str]()
        for number, (rows, entry) in enumerate(self._paired(outputs)):
            if rows is None or not rows.places:
                continue
            columns: Columns = {}
            form = _take_apart(entry, "", columns, f"outputs[{number}]")
            places = _places(rows, columns, f"outputs[{number}]", self._loader.context.rank)
            entries.append(columns)
            keys.append(np.stack([np.full_like(places, rows.step), places], axis=1))
            if rows.indices is not None:
                samples = plain_index(list(rows.indices))
                indices += map(repr, samples if rows.counted else product(samples, range(len(places))))
        return _Part(form, _joined(entries), np.concatenate(keys), indices)


def _take_apart(entry: Any, path: str, columns: Columns, name: str) -> Any:
    """Puts the entry's columns into ``columns``, on the CPU, and returns the entry with their paths in their place."""
    if isinstance(entry, Mapping) and is_dataclass(entry):  # such as a model's output in transformers
        entry = dict(entry)
    if isinstance(entry, tuple) and entry and all(isinstance(each, str) for each in entry):  # as torch collates text
        entry = list(entry)
    if isinstance(entry, list) or (isinstance(entry, torch.Tensor | np.ndarray) and entry.ndim):
        columns[path] = _on_cpu(entry)
        return path
    if (contents := children(entry)) is None:
        found = "has no dimensions" if hasattr(entry, "ndim") else f"is a `{type(entry).__name__}`"
        raise OutputsError(
            f"`{name}{path}` {found}. Give only tensors, arrays and lists that have a row for each sample."
            " A tuple of rows needs `list(...)`"
        )
    keys = list(entry) if isinstance(entry, Mapping) else range(len(contents))
    parts = zip(keys, contents, strict=True)
    return rebuilt(entry, [_take_apart(part, f"{path}[{key!r}]", columns, name) for key, part in parts])


def _map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    if (contents := children(value)) is None:
        return convert(value)
    converted = [_map_leaves(convert, each) for each in contents]
    return value if all(map(is_, contents, converted)) else rebuilt(value, converted)


def _on_cpu(column: Any) -> Any:
    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return (leaf.detach() if leaf.requires_grad else leaf).cpu()

    return _map_leaves(moved, column)


def _places(rows: Rows, columns: Columns, name: str, rank: int) -> Any:
    """Returns the place of each row of a step's columns. A ready-made batch may have any number of rows."""
    count = rows.samples if rows.counted else len(next(iter(columns.values()), ()))
    for path, column in columns.items():
        if len(column) != count:
            raise OutputsError(
                f"`{name}{path}` has {len(column)} rows, and its step had {count} samples. Give it a row for each"
                " sample. A list counts as rows, so hold several columns in a tuple or a dict"
            )
    places = rows.places if count == rows.samples else [in_a_run(rank, 1)[0]] * count
    return np.array([*places, *[PADDING] * (count - len(places))], np.int64)


def _joined(entries: Sequence[Columns]) -> Columns:
    for entry in entries:
        if missing := entry.keys() ^ entries[0].keys():
            raise OutputsError(f"`outputs[...]{min(missing)}` is in some entries only. Give all the same structure")
    return {path: _concatenated(path, [entry[path] for entry in entries]) for path in (entries[0] if entries else ())}


def _concatenated(path: str, pieces: list[Any]) -> Any:
    if all(isinstance(piece, list) for piece in pieces):
        return [row for piece in pieces for row in piece]
    forms = {"a list" if isinstance(piece, list) else _form_of(piece) for piece in pieces}
    if len(forms) > 1:
        first, second, *_ = sorted(forms)
        raise OutputsError(
            f"`outputs[...]{path}` is {first} in one step and {second} in another. Pad its rows to one shape, or give"
            " a list of them"
        )
    return torch.cat(pieces) if isinstance(pieces[0], torch.Tensor) else np.concatenate(pieces)


def _form_of(piece: Any) -> str:
    return (
        f"{'a tensor' if isinstance(piece, torch.Tensor) else 'an array'} with rows of shape {tuple(piece.shape[1:])}"
    )


def _merged(parts: list[_Part]) -> Any:
    parts = [part for part in parts if part.form is not None]
    if not parts:
        return []
    columns, keys = _joined([part.columns for part in parts]), np.concatenate([part.keys for part in parts])
    order = np.lexsort((keys[:, 1], keys[:, 0]))
    order = order[keys[order, 1] != PADDING]
    if indices := [index for part in parts for index in part.indices]:
        _, firsts = np.unique(np.array(indices)[order], return_index=True)
        order = order[np.sort(firsts)]
    return _map_leaves(lambda path: _rows_at(columns[path], order), parts[0].form)


def _rows_at(column: Any, order: Any) -> Any:
    if isinstance(column, list):
        return [column[row] for row in order.tolist()]
    return column.index_select(0, torch.from_numpy(order)) if isinstance(column, torch.Tensor) else column[order]
