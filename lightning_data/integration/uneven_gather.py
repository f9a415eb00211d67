"""Keeps ``self.all_gather`` working at an epoch's end, where ranks now hold different numbers of outputs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_data.connector.hook_inputs import names_used
from lightning_data.loaders.context import Context
from lightning_data.objects.containers import children, rebuilt
from lightning_data.objects.overrides import override_method


@contextmanager
def padding_gathers(trainer: Any, context: Context) -> Iterator[None]:
    """Fills short tensors and lists with repeats, as padding the data would have."""
    ranks = context.ranks

    def tell() -> None:
        context.warn(
            "gather",
            f"`all_gather` met unequal lengths after {context.name}, because each sample is evaluated once. The shorter"
            " ones are filled with repeats, so a metric computed from the result is not exact. Use a torchmetrics"
            " object or `self.log(..., sync_dist=True)`, or drop the repeats by sample id.",
        )

    def fill_lists(data: Any) -> Any:
        contents = children(data)
        if contents is None:
            return data
        if type(data) in (list, tuple):
            most, least = ranks.all_reduce_max([len(contents), -len(contents)])
            if most != -least and least:
                tell()
                contents += contents[-1:] * (most - len(contents))
        return rebuilt(data, [fill_lists(child) for child in contents])

    def gather_collection(gather: Callable[..., Any], data: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        return gather(fill_lists(data) if _is_world(group) else data, group, *args, **kwargs)

    def gather_tensor(gather: Callable[..., Any], tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if _is_world(group) and isinstance(tensor, torch.Tensor) and tensor.ndim:
            shapes = ranks.gather(tuple(tensor.shape))
            if len(set(shapes)) > 1:
                tell()
                longest = max(range(ranks.size), key=lambda rank: math.prod(shapes[rank]))
                if not all(map(math.prod, shapes)):  # a rank with nothing to repeat takes another's
                    spare = ranks.broadcast(tensor.detach().cpu() if ranks.rank == longest else None, longest)
                    tensor = tensor if tensor.numel() else spare.to(tensor.device)  # type: ignore[union-attr]
                for axis, size in enumerate(
                    map(max, zip(*(shape for shape in shapes if math.prod(shape)), strict=True))
                ):
                    tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
        return gather(tensor, group, *args, **kwargs)

    with override_method(trainer.lightning_module, "all_gather", gather_collection):
        with override_method(trainer.strategy, "all_gather", gather_tensor):
            try:
                yield
            except (RuntimeError, ValueError, IndexError) as error:
                error.add_note(
                    f"Each sample of {context.name} is evaluated once, so its batches and ranks are of unequal size. If"
                    " this code needs equal ones, pass `Trainer(data=DataOptions(exact_evaluation=False))`."
                )
                raise


def warn_of_zipped_gather(trainer: Any, stage: str, context: Context) -> None:
    """A raw gather of objects takes any lengths, so nothing would show that interleaving them loses samples."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        names = names_used(owner, f"on_{stage}_epoch_end", f"on_{stage}_end")
        if "zip" in names and names & {"all_gather_object", "gather_object"}:
            context.warn(
                "zip",
                f"`{type(owner).__name__}` gathers objects and calls `zip` after {context.name}, which left the ranks"
                " with unequal numbers of samples. `zip` over the ranks' lists drops the last ones: join the lists"
                " instead, or pass `Trainer(data=DataOptions(exact_evaluation=False))`.",
            )


def _is_world(group: Any) -> bool:
    return group is None or group is torch.distributed.group.WORLD
