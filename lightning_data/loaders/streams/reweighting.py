"""Works out the weights by which a stream's mixes are read, given those that held before each resume."""

import math
from collections.abc import Sequence

from lightning_data.loaders.context import Context
from lightning_data.loaders.position import EarlierWeights, Position
from lightning_data.order.turns import Shares
from lightning_data.ranks.base import Ranks
from lightning_data.workers.mix_passes import MixPlan

Weights = tuple[EarlierWeights, ...]  # oldest first


def after_resume(position: Position, then: Sequence[Shares], now: Sequence[Shares]) -> Position:
    """Returns a stored position at which the shares that were saved with it end, if they are not the present ones."""
    if list(map(len, then)) != list(map(len, now)):  # these are other mixes
        return position._replace(weights=())
    if list(then) == list(now):
        return position
    ended = EarlierWeights(tuple(then), position.stream.turns, position.batches)
    return position._replace(weights=(*position.weights, ended))


def one_pass_later(position: Position) -> Position:
    """Takes the start of the next pass, and keeps the weights of those passes that a resume may read again."""
    older = (each._replace(passes_ago=each.passes_ago + 1) for each in position.weights)
    return position._replace(weights=tuple(each for each in older if each.passes_ago == 1 or position.past))


def as_of(weights: Weights, passes_ago: int) -> Weights:
    """Returns the weights as an earlier pass sees them. Those that ended after that pass have a negative age."""
    return tuple(each._replace(passes_ago=each.passes_ago - passes_ago) for each in weights)


def plans(weights: Weights, mixes: int, checked: bool, lasts: bool) -> list[MixPlan]:
    """Returns the plan of each mix for one pass."""

    def ends(each: EarlierWeights, mix: int) -> list[float]:
        if each.passes_ago < 0:
            return [math.inf]
        return [turns[mix] for turns in each.turns] if each.turns else [0]

    held = [each for each in weights if each.passes_ago <= 0]
    return [MixPlan([(each.shares[mix], ends(each, mix)) for each in held], checked, lasts) for mix in range(mixes)]


def agreed(weights: Weights, dealt: Sequence[bool], ranks: Ranks) -> Weights:
    """Ends the weights of a mix that all readers read whole at the furthest turn that any reached. A collective."""
    if not any(dealt) or all(each.passes_ago for each in weights):
        return weights
    all_ranks, ended = ranks.gather(weights), []
    for at, each in enumerate(weights):
        readers = [turns for own in all_ranks for other in own[at : at + 1] for turns in other.turns or ()]
        furthest = list(map(max, zip(*readers, strict=True)))
        turns = each.turns and tuple(
            tuple(furthest[mix] if dealt[mix] else count for mix, count in enumerate(own)) for own in each.turns
        )
        ended.append(each._replace(turns=turns))
    return tuple(ended)


def latest_return(weights: Weights, now: Sequence[Shares]) -> int:
    """Returns the batch of this pass at which a source last came back, after it had been read and then left out."""
    held = [each for each in weights if not each.passes_ago]
    if not held:
        return 0
    latest, seen = 0, set[tuple[int, int]]()
    for each, following in zip(held, [*(each.shares for each in held[1:]), now], strict=True):
        if (_drawn_from(following) - _drawn_from(each.shares)) & seen:
            latest = each.batches
        seen |= _drawn_from(each.shares) if each.batches else set()
    return latest


def _drawn_from(shares: Sequence[Shares]) -> set[tuple[int, int]]:
    return {(mix, source) for mix, own in enumerate(shares) for source, share in enumerate(own) if share}


def refusal(context: Context, reason: str) -> RuntimeError:
    return RuntimeError(
        f"Cannot resume {context.name} with other weights for its `mix`, since {reason}. Resume with the weights that"
        " the checkpoint was saved with, and change them at a resume with a plain `DataLoader` and the same ranks,"
        " workers and batch size."
    )
