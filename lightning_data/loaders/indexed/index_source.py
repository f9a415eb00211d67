"""Finds where a DataLoader's indices come from, by trying what its wrappers do with made-up contents."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from lightning_data.objects.copies import trial_copy
from lightning_data.objects.parts import is_sampler, overrides_iter


@dataclass(frozen=True)
class IndexSource:
    """Names the objects from which a DataLoader takes its indices."""

    slot: str  # the attribute that torch iterates: "batch_sampler" or "sampler"
    whole: Any  # the sampler or batch sampler in that slot, without an endless wrapper around it
    batcher: Any  # `whole`, if it only groups the indices of an inner sampler
    repeater: tuple[Any, str] | None  # an endless wrapper, and its attribute that holds `whole`

    @property
    def sampler(self) -> Any:
        """The sampler whose entries are dealt out. With a batch sampler, torch ignores ``loader.sampler``."""
        return self.whole if self.batcher is None else self.batcher.sampler


def index_source(loader: DataLoader[Any]) -> IndexSource:
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    whole, repeater = getattr(loader, slot), None
    if overrides_iter(loader) and (name := _repeated_attribute(whole)):
        whole, repeater = getattr(whole, name), (whole, name)
    plain = False
    if slot == "batch_sampler" and isinstance(whole, BatchSampler):
        from_arguments = (
            whole.sampler is loader.sampler and whole.batch_size == loader.batch_size if loader.batch_size else False
        )
        plain = type(whole).__iter__ is BatchSampler.__iter__ or (from_arguments and _only_groups(whole))
    return IndexSource(slot, whole, whole if plain else None, repeater)


def _try_with(wrapper: Any, replacements: dict[str, Any], count: int) -> list[Any] | None:
    """Returns the first things that a copy of the wrapper yields over made-up contents, or None if it raises."""
    try:
        twin = trial_copy(wrapper, None, [getattr(wrapper, name) for name in replacements])
        vars(twin).update(replacements)
        return list(islice(twin, count))
    except Exception:  # it does more with its contents than the plain kind that we look for
        return None


def _only_groups(batcher: BatchSampler) -> bool:
    size = batcher.batch_size
    indices = list(range(2 * size))
    return _try_with(batcher, {"sampler": indices}, 3) == [indices[:size], indices[size:]]


def _repeated_attribute(wrapper: Any) -> str | None:
    """Returns the attribute that ``wrapper`` yields from again and again, if that is all it does."""
    if not is_sampler(wrapper):
        return None
    for name, value in vars(wrapper).items():
        if is_sampler(value) or type(value) is list:
            if _try_with(wrapper, {name: [[0], [1]]}, 7) == [[0], [1]] * 3 + [[0]]:
                return name
    return None
