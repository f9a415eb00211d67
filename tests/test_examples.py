import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import python

ROOT = Path(__file__).parent.parent


def output(name):
    return python(ROOT / "examples" / name)


def output_without_noise(name):
    done = subprocess.run([sys.executable, ROOT / "examples" / name], capture_output=True, text=True, timeout=100)
    text = done.stdout + done.stderr
    assert done.returncode == 0, text
    assert not re.search("GPU available|Initializing distributed|Seed set|Trainable params", text)
    return text


@pytest.mark.slow
def test_digits():
    text = output_without_noise("digits.py")
    accuracies = re.findall(r"saw 1439 of 1439 samples, 1 of them twice as padding; accuracy ([\d.]+)", text)
    assert len(accuracies) == 5 and float(accuracies[-1]) > 0.9
    assert re.search(r"train_dataloader +by samples +7200 +5 ", text)


def test_before_and_after_as_the_readme_shows_it():
    text = output("before_after.py")
    means = re.findall(r"(?:true mean|pytorch_lightning|lightning_data): .*", text)  # some gloo versions print too
    assert means == ["true mean: 6.00", "pytorch_lightning: 5.27", "lightning_data: 6.00"]
    assert (ROOT / "examples/before_after.py").read_text().partition('"""\n\n')[2] in (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_datamodule():
    text = output("datamodule.py")
    assert text.count("building the dataset") == 1 and "validation error: 0.0000" in text


@pytest.mark.slow
def test_reusable_loader():
    epochs = re.findall(r"by rank (.*), workers (.*)", output("reusable_loader.py"))
    assert [sorted(i for ids in ast.literal_eval(samples) for i in ids) for samples, _ in epochs] == [[*range(8)]] * 3
    assert len({workers for _, workers in epochs}) == 1


@pytest.mark.slow
def test_fabric_loop():
    text = output("fabric_loop.py")
    samples = " ".join(re.findall(r"samples \[.*\]", text))
    assert "resumed" in text and sorted(map(int, re.findall(r"\d+", samples))) == list(range(12))


@pytest.mark.slow
def test_kill_and_resume():
    text = output("kill_and_resume.py")
    assert "after 24 samples" in text and "96 of 96 samples seen, 0 repeated" in text


@pytest.mark.slow
def test_language_model():
    text = output_without_noise("language_model.py")
    losses = re.findall(r"on (\d) ranks: loss ([\d.]+)", text)
    assert losses[0][0] == "2" and losses[-1][0] == "3"
    assert float(losses[0][1]) > 4 and float(losses[-1][1]) < 0.6
    assert all(float(loss) < 1.5 for ranks, loss in losses if ranks == "3")  # the weights were resumed
    assert "story: weight 0.6, 60.0% of the samples; each of its 1200 was seen 1 time(s)" in text
    assert "counting: weight 0.3, 30.0% of the samples; each of its 600 was seen 1 time(s)" in text
    assert "addition: weight 0.1, 10.0% of the samples; each of its 100 was seen 2 time(s)" in text
    left = 2000 - int(re.search(r"stopped after (\d+) of 2000", text)[1])
    assert 500 < left < 1500 and re.search(rf"train_dataloader +by batches +{left} +0 +0 ", text)
    sources = re.findall(r"source \d: (\d+) samples, [\d.]+ passes", text)
    assert len(sources) == 3 and sum(map(int, sources)) == left


def test_corrupt_images():
    text = output_without_noise("corrupt_images.py")
    for label in ("corrupt files in train_dataloader", "corrupt files in predict_dataloader", "no prediction for"):
        assert f"{label}: blue/07.jpg green/21.jpg red/33.jpg\n" in text
    assert re.search(r"train_dataloader +by samples +360 +9 +0 ", text)
    assert "wrote 117 predictions for 120 files, such as 0,blue/00.jpg,blue; 117 are right" in text
