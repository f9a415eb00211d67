"""What a cache gives back, in one process."""

import copy
import io
import pickle
import random
import sys
import threading
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_data import DataConnector, cache
from tests.kit import Ids, Stream

# torch 2.4 warns of its own way to unpickle a tensor.
pytestmark = pytest.mark.filterwarnings("error", "ignore:You are using `torch.load`")


class Counts:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, /, *args, **kwargs):
        self.calls += 1
        return self.function(*args, **kwargs)


def miss_and_hit(value):
    load = cache(source := Counts(lambda: value))
    results = load(), load()
    assert source.calls == 1
    return results


@pytest.mark.parametrize("side", [3, 80])
def test_tensors_and_arrays_keep_their_types_and_layouts(side):
    whole = torch.rand(side, side, 3)
    dense = [whole, whole.permute(2, 0, 1), whole.bfloat16(), whole > 0.5, whole[0, 0, 0], whole[:0], whole[:1].mT]
    for tensor in dense:
        for got in miss_and_hit(tensor):
            assert torch.equal(got, tensor) and (got.dtype, got.stride()) == (tensor.dtype, tensor.stride())
    for tensor in (whole[::2, 1:], whole[0].expand(4, -1, -1), whole.cfloat().conj(), whole.to_sparse()):
        assert all(torch.equal(got.to_dense(), tensor.to_dense()) for got in miss_and_hit(tensor))
    array = whole.numpy()
    for each in (array, array.T, array[::-2], array.astype(">f8"), array.astype(object), array.astype("M8[s]")):
        assert all(got.dtype == each.dtype and np.array_equal(got, each) for got in miss_and_hit(each))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "1", "P", "CMYK", "I", "F", "I;16", "palette with alpha"])
def test_images_keep_their_pixels(mode):
    colours = Image.fromarray(np.random.randint(256, size=(70, 81, 4), dtype=np.uint8))
    image = colours.convert("RGB").convert(mode) if mode in Image.MODES else colours.quantize(9)
    image.info["dpi"] = 7
    for got in miss_and_hit(image):
        assert got == image and got.convert("RGBA") == image.convert("RGBA")
        got.paste(0, (0, 0, 9, 9))


def test_an_image_that_was_only_opened_is_decoded_and_a_bad_one_raises():
    Image.effect_noise((64, 64), 50).save("good.png")
    Path("bad.png").write_bytes(Path("good.png").read_bytes()[:2000])
    load = cache(lambda name: Image.open(io.BytesIO(Path(name).read_bytes())))
    first = np.array(load("good.png"))
    Path("good.png").unlink()
    assert np.array_equal(load("good.png"), first)
    with pytest.raises(OSError, match="truncated"):
        load("bad.png")


def test_an_opened_image_keeps_the_alpha_of_its_palette():
    image = Image.fromarray(np.random.randint(256, size=(9, 9, 4), dtype=np.uint8)).quantize(9)
    image.save(data := io.BytesIO(), "TGA")
    (opened := Image.open(data)).load()
    assert all(got.convert("RGBA") == opened.convert("RGBA") for got in miss_and_hit(opened))


def test_anything_that_pickles():
    Local = namedtuple("Local", "text more")
    for value in (None, Local("a", {1: [2.0, b"x"]})):
        assert all(got == value and type(got) is type(value) for got in miss_and_hit(value))


@pytest.mark.parametrize("max_bytes", [None, 0])
def test_each_reader_gets_a_private_copy(max_bytes):
    sample = torch.zeros(5000), np.zeros(5000), torch.zeros(2), np.zeros(2), [0]
    dataset = cache([sample, sample], max_bytes=max_bytes)
    for index in (0, 0, 1, 1, 0):
        for part in dataset[index]:
            assert part[0] == 0
            part[0] = 1


def test_keys_tell_types_and_contents_apart_but_not_objects():
    load = cache(source := Counts(lambda *args, **kwargs: repr((args, kwargs))))

    def arguments():
        return [1, 1.0, True, "1", Path("1"), (1,), [1], np.ones(1), np.ones((1, 1)), torch.ones(1), torch.zeros(1)]

    for each in (*arguments(), *arguments()):
        assert load(each) == repr(((each,), {})) and load(self=each) == repr(((), {"self": each}))
    text = "a long text"
    assert load(text, text) == load(text, text.upper().lower())
    assert source.calls == 2 * len(arguments()) + 1


def test_many_entries_are_found_again():
    load = cache(source := Counts(str))
    assert [load(i % 700) for i in range(1400)] == [str(i % 700) for i in range(1400)] and source.calls == 700


def test_errors_are_not_kept():
    load = cache(Path.read_text)
    with pytest.raises(FileNotFoundError):
        load(Path("late"))
    Path("late").write_text("here")
    assert load(Path("late")) == "here"


@pytest.mark.parametrize("value", [threading.Lock(), torch.ones(1, requires_grad=True)])
def test_what_cannot_be_copied_passes_through_with_one_warning(value):
    gives, takes = cache(lambda: value), cache(id)
    with pytest.warns(UserWarning, match="cannot keep calls with such") as caught:
        assert gives() is gives() is value and takes(value) == takes(value) == id(value)
    assert len(caught) == 2


# Random draws.

MODULE_RNG = np.random.default_rng(0)


class Holds(Ids):
    def __init__(self, rng):
        super().__init__(4)
        self.transforms = [{"rng": rng}]

    def __getitem__(self, i):
        rng = self.transforms[0]["rng"]
        return float(torch.rand((), generator=rng)) if isinstance(rng, torch.Generator) else rng.random()


PIPELINES = {"train": Holds(np.random.default_rng(0))}  # as a script keeps its albumentations


class HoldsInClass(Ids):
    pipeline = Holds(np.random.default_rng(0))

    def __getitem__(self, i):
        return self.pipeline[i]


class MakesLate(Ids):
    rng = None

    def __getitem__(self, i):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


class Calls(Ids):
    def __init__(self, function):
        super().__init__(4)
        self.function = function

    def __getitem__(self, i):
        return self.function()


@pytest.mark.parametrize(
    "source",
    [
        *map(Calls, (random.random, np.random.rand, lambda: float(torch.rand(())), lambda: MODULE_RNG.random())),
        *map(Calls, (np.random.normal, lambda: random.gauss(0, 1))),  # each second call moves only a spare value
        *map(Holds, (random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator())),
        MakesLate(4),
        Calls(lambda: PIPELINES["train"][0]),
        HoldsInClass(4),
    ],
)
def test_draws_are_not_frozen(source):
    dataset = cache(source)
    with pytest.warns(UserWarning, match="draw random numbers") as caught:
        assert len({dataset[i % 4] for i in range(12)}) == 12
    assert len(caught) == 1


def test_a_generator_as_an_argument_moves_on():
    load = cache(lambda rng: rng.random())
    with pytest.warns(UserWarning, match="draw random numbers"):
        rngs = [random.Random(0), random.Random(0)]
        assert len({load(rng) for rng in 2 * rngs}) == 2 and rngs[0].getstate() == rngs[1].getstate()


def test_only_the_calls_that_draw_are_left_out():
    load = cache(source := Counts(lambda i: i and random.random()))
    with pytest.warns(UserWarning, match="draw random numbers"):
        assert len({load(i % 2) for i in range(1, 7)}) == 4
    assert source.calls == 4


def test_watching_moves_no_generator():
    def draws(load):
        np.random.seed(0)
        return [load(i % 3) + np.random.normal() for i in range(6)]

    assert draws(cache(float)) == draws(float)


# Datasets.


class Batched(Ids):
    def __init__(self, n, collate=list):
        super().__init__(n)
        self.collate, self.asked = collate, []

    def __getitems__(self, indices):
        self.asked.append(list(indices))
        return self.collate(indices)


def test_getitems_is_asked_only_for_what_is_missing():
    dataset = cache(Subset(source := Batched(9), range(1, 9)))
    assert [dataset.__getitems__(each) for each in ([0, 2], [1, 2, 3], [3, 0])] == [[1, 3], [2, 3, 4], [4, 1]]
    assert source.asked == [[1, 3], [2, 4]]
    assert not hasattr(cache(Ids(3)), "__getitems__")


@pytest.mark.parametrize("collate", [lambda ids: {"x": ids}, lambda ids: [ids, [-i for i in ids]]])
def test_a_batch_that_getitems_has_collated_is_kept_whole(collate):
    dataset, batches = cache(source := Batched(4, collate)), [[0, 1], [1, 0], [0, 1]]
    assert list(DataLoader(dataset, batch_sampler=batches, collate_fn=lambda x: x)) == list(map(collate, batches))
    assert source.asked == batches[:2]


class Scaled(Ids):
    scale = 1

    def __getitem__(self, i):
        return i * self.scale


def test_attributes_are_the_sources_and_setting_one_gives_no_old_samples():
    dataset = cache(source := Scaled(3))
    assert (len(dataset), dataset.n, dataset[2], len(dataset + dataset)) == (3, 3, 2, 6)
    dataset.scale = 10
    assert (source.scale, dataset[2]) == (10, 20)


def test_a_copy_starts_empty_and_a_pickle_shares():
    dataset = cache(Subset(source := Scaled(3), range(3)))
    assert dataset[1] == 1
    source.scale = 10
    assert (copy.deepcopy(dataset)[1], copy.copy(dataset)[1], pickle.loads(pickle.dumps(dataset))[1]) == (10, 10, 1)


class Epochs(Ids):
    def set_epoch(self, epoch):
        pass


@pytest.mark.parametrize("source", [Epochs(2), ConcatDataset([Ids(1), Subset(Epochs(2), [0])])])
def test_a_dataset_with_set_epoch_is_refused(source):
    with pytest.raises(TypeError, match="`Epochs` has `set_epoch`"):
        cache(source)


def test_other_bad_input_is_refused():
    for source in (Stream(3), DataLoader(Ids(3)), 3, "a/folder"):
        with pytest.raises(TypeError, match="a function or an indexable dataset"):
            cache(source)
    for bound in (-1, "8GB"):
        with pytest.raises(ValueError, match="not a number of bytes"):
            cache(str, max_bytes=bound)
    with pytest.raises((TypeError, RuntimeError)) as caught:  # Python 3.11 wraps it

        class Folder:
            @cache
            def load(self, path): ...

    assert "self.load = cache(self.load)" in str(caught.value.__cause__ or caught.value)


def test_it_steps_aside_on_other_systems(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        dataset = pickle.loads(pickle.dumps(cache(Batched(4))))
    loader = DataConnector().prepare_dataloader(DataLoader(dataset, 4))
    assert [batch.tolist() for _ in range(2) for batch in loader] == dataset.asked == 2 * [[0, 1, 2, 3]]
    assert dataset[1] == 1 and "keeps nothing" in str(loader.data_report())
