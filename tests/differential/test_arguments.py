"""The programs draw every Trainer argument that bears on data, in each of its forms. Nothing is run here."""

import inspect
import types
import typing

import pytest
import pytorch_lightning as pl

from tests.differential.arguments import FROM_THE_PROGRAM, NOT_ABOUT_DATA, TESTED_ELSEWHERE, TIMES, VALUES, build
from tests.differential.programs import draw

PARAMETERS = inspect.signature(pl.Trainer).parameters

# `same_after_resume` gives the reasons.
NOT_RESUMED = {
    "barebones": [True],
    "fast_dev_run": [True, 2],
    "limit_train_batches": [0],
    "max_steps": [0],
    "max_epochs": [0],
    "val_check_interval": TIMES,
}


def spelled(values):
    """Spells each value of each argument, since 1, 1.0 and True are equal but mean different things."""
    return {f"{name}={value!r}" for name in values for value in values[name]}


def types_in(annotation):
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return {type(member) for member in members}
    if origin in (typing.Union, types.UnionType):
        return {kind for member in members for kind in types_in(member)}
    return {origin or annotation}


def test_each_argument_is_drawn_or_listed_as_not_drawn():
    assert set(PARAMETERS) - {*VALUES, *FROM_THE_PROGRAM, *TESTED_ELSEWHERE, *NOT_ABOUT_DATA} == set()


@pytest.mark.parametrize("name", sorted(VALUES.keys() - {"logger"}))  # a program's logger is its recorder, or none
def test_each_type_that_lightning_takes_has_a_value(name):
    values = [build(value) for value in VALUES[name]]
    kinds = {base for value in values for base in type(value).__mro__ if (type(value), base) != (bool, int)}
    assert types_in(PARAMETERS[name].annotation) <= kinds


@pytest.mark.parametrize("comparison", ["stock", "ranks", "resume"])
def test_the_seeds_of_make_differential_draw_every_value(comparison):
    programs = [draw(seed, comparison) for seed in range(1500)]
    drawn = {f"{name}={value!r}" for program in programs for name, value in program.flags.items()}
    left_out = spelled(NOT_RESUMED) if comparison == "resume" else set()
    assert spelled(VALUES) - left_out - drawn == set()
    assert {call for program in programs for call in program.calls} == {"validate", "test", "predict"}
