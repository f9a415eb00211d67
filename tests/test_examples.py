import ast
import re
import subprocess
import sys
from pathlib import Path

from tests.kit import python

ROOT = Path(__file__).parent.parent


def output(name):
    return python(ROOT / "examples" / name)


def test_digits():
    done = subprocess.run([sys.executable, ROOT / "examples/digits.py"], capture_output=True, text=True, timeout=100)
    text = done.stdout + done.stderr
    assert done.returncode == 0, text
    accuracies = re.findall(r"saw 1439 of 1439 samples, 1 of them twice as padding; accuracy ([\d.]+)", text)
    assert len(accuracies) == 5 and float(accuracies[-1]) > 0.9
    assert re.search(r"train_dataloader +by samples +7200 +5 ", text)
    assert not re.search("GPU available|Initializing distributed|Seed set|Trainable params", text)


def test_before_and_after_as_the_readme_shows_it():
    text = output("before_after.py")
    means = re.findall(r"(?:true mean|pytorch_lightning|lightning_data): .*", text)  # some gloo versions print too
    assert means == ["true mean: 6.00", "pytorch_lightning: 5.27", "lightning_data: 6.00"]
    assert (ROOT / "examples/before_after.py").read_text().partition('"""\n\n')[2] in (ROOT / "README.md").read_text()


def test_datamodule():
    text = output("datamodule.py")
    assert text.count("building the dataset") == 1 and "validation error: 0.0000" in text


def test_reusable_loader():
    epochs = re.findall(r"by rank (.*), workers (.*)", output("reusable_loader.py"))
    assert [sorted(i for ids in ast.literal_eval(samples) for i in ids) for samples, _ in epochs] == [[*range(8)]] * 3
    assert len({workers for _, workers in epochs}) == 1


def test_fabric_loop():
    text = output("fabric_loop.py")
    samples = " ".join(re.findall(r"samples \[.*\]", text))
    assert "resumed" in text and sorted(map(int, re.findall(r"\d+", samples))) == list(range(12))


def test_kill_and_resume():
    text = output("kill_and_resume.py")
    assert "after 24 samples" in text and "96 of 96 samples seen, 0 repeated" in text
