"""Keeps users' gathers working where ranks hold different numbers of outputs."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from lightning_data.iteration.step_guard import StepGuard, UnevenEvaluationError, cure_for_uneven
from lightning_data.loaders.context import Context
from lightning_data.objects.containers import children, rebuilt
from lightning_data.objects.notes import add_note
from lightning_data.objects.overrides import override_method
from lightning_data.trainer.adapter import Adapter


class _Padding:
    """Fills short tensors and lists with repeats, as padding the data would have."""

    def __init__(self, context: Context, guard: StepGuard | None) -> None:
        self._context, self._ranks, self._guard = context, context.ranks, guard

    def _applies(self, group: Any) -> bool:
        world = group is None or group is dist.group.WORLD
        if world and self._guard is not None:  # ranks without a batch must come before we can compare sizes
            self._guard.before_collective(0)
        return world

    def collection(self, gather: Callable[..., Any], data: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        return gather(self._fill_lists(data) if self._applies(group) else data, group, *args, **kwargs)

    def tensor(self, gather: Callable[..., Any], tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, torch.Tensor) and tensor.ndim and self._applies(group):
            tensor = self._fill_tensor(tensor)
        return gather(tensor, group, *args, **kwargs)

    def _fill_lists(self, data: Any) -> Any:
        if (contents := children(data)) is None:
            return data
        if type(data) in (list, tuple):
            most, least = self._ranks.all_reduce_max([len(contents), -len(contents)])
            if most != -least and least:
                self._warn()
                contents += contents[-1:] * (most - len(contents))
        return rebuilt(data, list(map(self._fill_lists, contents)))

    def _fill_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        ranks = self._ranks
        shapes = ranks.gather(tuple(tensor.shape))
        if len(set(shapes)) == 1:
            return tensor
        self._warn()
        if not all(map(math.prod, shapes)):  # a rank with nothing to repeat takes another's
            longest = max(range(ranks.size), key=lambda rank: math.prod(shapes[rank]))
            spare = ranks.broadcast(tensor.detach().cpu(), longest)
            tensor = tensor if tensor.numel() else spare.to(tensor.device)
        for axis, size in enumerate(map(max, zip(*filter(math.prod, shapes), strict=True))):
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
        return tensor

    def _warn(self) -> None:
        self._context.warn(
            "gather",
            f"`all_gather` met unequal lengths after {self._context.name}, because each sample is evaluated once. The"
            " shorter ones are filled with repeats, so a metric computed from the result is not exact. Use"
            " `self.trainer.gather_outputs(outputs)`, which gives each sample's row once, or a torchmetrics object.",
        )


@contextmanager
def padding_gathers(adapter: Adapter, context: Context, guard: StepGuard | None = None) -> Iterator[None]:
    padding = _Padding(context, guard)
    with override_method(adapter.module, "all_gather", padding.collection):
        with override_method(adapter.trainer.strategy, "all_gather", padding.tensor):
            try:
                yield
            except UnevenEvaluationError:
                raise
            except (RuntimeError, ValueError, IndexError) as error:
                add_note(
                    error,
                    f"Each sample of {context.name} is evaluated once, so its batches and ranks are of unequal size. If"
                    f" this code needs equal ones, {cure_for_uneven(context)}.",
                )
                raise


def padding_after_evaluation(adapter: Adapter) -> AbstractContextManager[None]:
    """Pads the user's gathers if the run's latest evaluation has left the ranks uneven."""
    return nullcontext() if adapter.run.uneven is None else padding_gathers(adapter, adapter.run.uneven)


@contextmanager
def warning_of_unequal_lists(context: Context | None) -> Iterator[None]:
    """Warns if ``all_gather_object`` gives unequal lists after an uneven loader, which no error would show."""
    if context is None:
        yield
        return

    def check_lengths(gather: Callable[..., Any], gathered: Any, *args: Any, **kwargs: Any) -> Any:
        result = gather(gathered, *args, **kwargs)
        if len({len(each) for each in gathered if isinstance(each, list | tuple)}) > 1:
            context.warn(
                "zip",
                f"`all_gather_object` gave lists of unequal length after {context.name}, because each sample is"
                f" evaluated once. Joining them is exact, and `trainer.gather_outputs` also orders them. `zip`"
                f" over the ranks' lists drops the last samples: for that, {cure_for_uneven(context)}.",
            )
        return result

    with override_method(dist, "all_gather_object", check_lengths):
        yield
