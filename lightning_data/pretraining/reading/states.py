"""Starts, carries on and redeals the states of a rank's readers. A reader's state has a part for each stage."""

import json
from collections.abc import Sequence

from lightning_data.order.keys import derive_seed
from lightning_data.pretraining.reading.stages import Readers, Stage
from lightning_data.workers.config import ReaderState, ReaderStates, StageState

SEEDS = "seeds"  # the key of the part from which each batch is seeded


def seeds_state(seed: int, batches: int = 0) -> StageState:
    return {"next": json.dumps([seed, batches]).encode()}


def seeds_in(state: ReaderState) -> tuple[int, int]:
    """Returns a reader's seed, and the number of its next batch."""
    seed, batches = json.loads(state[SEEDS]["next"])
    return seed, batches


def completed(states: ReaderStates | None, root: Stage, seed: int, readers: Readers) -> ReaderStates:
    """Returns the states with the start of each stage that has none."""
    states = states or ReaderStates(({},) * len(readers.own))
    new = {SEEDS: [seeds_state(derive_seed(seed, "batches", reader)) for reader in readers.own]}
    new |= {stage.key: stage.first_states(seed, readers) for stage in root.all_stages()}
    workers = ({**{key: each[at] for key, each in new.items()}, **own} for at, own in enumerate(states.workers))
    return states._replace(workers=tuple(workers))


def carried_on(states: ReaderStates, root: Stage) -> ReaderStates | None:
    """Returns what the next epoch goes on from: the states of the stages that never end."""
    if not (keys := [stage.key for stage in root.all_stages() if stage.is_endless]):
        return None
    workers = tuple({key: own[key] for key in keys} for own in states.workers)
    return ReaderStates(workers, states.turn if root.is_endless else 0)


def redealt(old: Sequence[ReaderState], root: Stage, readers: Readers) -> ReaderStates:
    """Returns the states of this rank's readers, given those of all readers of another shape."""
    stages = [stage for stage in root.all_stages() if stage.key in old[0]]
    new = {stage.key: stage.redealt([state[stage.key] for state in old], readers) for stage in stages}
    if SEEDS in old[0]:
        new[SEEDS] = [seeds_state(derive_seed(*seeds_in(old[0]), reader)) for reader in readers.own]
    return ReaderStates(tuple({key: each[at] for key, each in new.items()} for at in range(len(readers.own))))
