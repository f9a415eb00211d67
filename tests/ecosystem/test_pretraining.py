"""`examples/pretraining.py` does what it shows, and `docs/pretraining.md` shows its code and its output.

The example runs once, with a callback that notes each step, and with a column that gives every token a number. That
makes it one test, which is divided into checks.
"""

import copy
import importlib.util
import re
from collections import Counter
from glob import glob
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import default_collate

from lightning_data import FileStream, batches_at, pack
from tests.test_docs import FENCE, ROOT, pattern, tidy

EXAMPLE, GUIDE = ROOT / "examples/pretraining.py", ROOT / "docs/pretraining.md"
SOURCES, EOS = ("web", "code", "math"), 0
DOCUMENTS, TOKENS = 10_000, 1000  # more than a source and a document have


class Notes(pl.Callback):
    """Saves each rank's batches of each step. Before some steps, it also saves the weights and gradients."""

    def __init__(self, job):
        self.job, self.batches = job, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(copy.deepcopy(batch))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.weights = copy.deepcopy(module.state_dict()) if trainer.global_step % 30 == 0 else None

    def on_train_batch_end(self, trainer, module, *_):
        if len(self.batches) == trainer.accumulate_grad_batches:
            note = {"batches": self.batches, "loss": trainer.callback_metrics["loss"]}
            if self.weights:
                note |= {"weights": self.weights, "gradients": [each.grad for each in module.parameters()]}
            torch.save(note, f"note-{self.job}-{trainer.global_step - 1}-{trainer.global_rank}.pt")
            self.batches = []


def notes(job, step):
    return [torch.load(path) for path in sorted(glob(f"note-{job}-{step}-*.pt"))]


def batches(job, steps):
    return [batch for step in steps for note in notes(job, step) for batch in note["batches"]]


def numbers(job, steps):
    return torch.cat([batch["number"].flatten() for batch in batches(job, steps)]).tolist()


def instrumented_example():
    spec = importlib.util.spec_from_file_location("pretraining", EXAMPLE)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    make_trainer, train_loader, trainers = example.make_trainer, example.train_loader, []

    def noting_trainer(**arguments):
        trainers.append(trainer := make_trainer(**arguments))
        trainer.callbacks.insert(0, Notes(len(trainers)))
        return trainer

    def numbering_loader(*arguments, **keywords):
        """Its items are each text with its number, since some texts are equal."""

        def numbered(read, parts):
            def read_numbered(part):
                source = SOURCES.index(Path(part if isinstance(part, str) else part[0]).parent.name)
                first = source * DOCUMENTS + parts.index(part) * DOCUMENTS // len(parts)
                return enumerate(read(part), first)

            return read_numbered

        def stream(parts, read, transform, **options):
            def with_numbers(item):
                tokens = transform(item[1])
                return {"input_ids": tokens, "labels": tokens, "number": item[0] * TOKENS + torch.arange(len(tokens))}

            return FileStream(parts, numbered(read, parts), transform=with_numbers, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(example, "FileStream", stream)
            return train_loader(*arguments, **keywords)

    example.make_trainer, example.train_loader = noting_trainer, numbering_loader
    return example, trainers


def check_each_token_comes_once(first, second):
    trained = first + second
    assert len(trained) == len(set(trained)) == 80 * 24 * 64
    reached = Counter(number // TOKENS for number in trained)
    assert all(number % TOKENS < reached[number // TOKENS] for number in trained)  # so no document has a gap
    ends = {number for batch in batches(1, range(30)) for number in batch["number"][batch["input_ids"] == EOS].tolist()}
    begun = {number + 1 for number in set(first) - ends} - set(first)
    assert begun and begun <= set(second)  # the documents that the checkpoint had cut went on


def shares(trained):
    counts = Counter(number // TOKENS // DOCUMENTS for number in trained)
    return [100 * counts[source] / len(trained) for source in range(3)]


def check_loss_and_gradients(example, job, step):
    """They are those of one process that takes each piece of a document by itself, and averages over all tokens."""
    first = notes(job, step)[0]
    model = example.LanguageModel(len(first["weights"]["llama.lm_head.weight"]))
    model.load_state_dict(first["weights"])
    pieces = [
        row[documents == number]
        for batch in batches(job, [step])
        for row, documents in zip(batch["input_ids"], batch["document_ids"], strict=True)
        for number in documents.unique()
    ]
    logits = torch.cat([model.llama(piece[None]).logits[0, :-1] for piece in pieces])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([piece[1:] for piece in pieces]))
    torch.testing.assert_close(first["loss"], loss.detach())
    torch.testing.assert_close(first["gradients"], list(torch.autograd.grad(loss, list(model.parameters()))))


def check_the_validation_loss(example, trainer):
    tokenizer = example.AutoTokenizer.from_pretrained("tokenizer")
    model = example.LanguageModel(len(tokenizer))
    model.load_state_dict(torch.load("run/step=80.ckpt", weights_only=False)["state_dict"])
    texts = [text for path in glob("valid/*") for text in example.read_jsonl(path)]
    rows = list(pack([example.tokenize(tokenizer, text) for text in texts], 64))
    total, tokens = model(default_collate(rows))
    # Each rank cuts its own documents into rows, so some tokens have another context here.
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx((total / tokens).item(), rel=0.03)


def check_the_spike_is_skipped(trainer):
    ((start, steps),) = trainer.data_connector.options.skip_steps.items()
    spike, later = range(start, start + steps), range(start, 80 - steps)
    before, after = ([notes(job, step)[0]["loss"].item() for step in range(start - 1, 80)] for job in (2, 3))
    assert max(before) > 1.3 * before[0] and max(after) < 1.2 * after[0]
    assert numbers(3, later) == numbers(2, [step + steps for step in later])
    assert trainer.data_report()[0]["dropped"] == len(numbers(2, spike)) // 64 == steps * 24


def check_the_guides_output(printed):
    printed = re.sub(r"\d\.\d", "#", tidy(printed))  # the last digit of a loss may differ between machines
    for kind, text in FENCE.findall(GUIDE.read_text()):
        if kind == "text":
            assert re.search(pattern(re.sub(r"\d\.\d", "#", text), False), printed), printed


@pytest.mark.timeout(400)
def test_the_example(capsys, monkeypatch):
    example, trainers = instrumented_example()
    given = []
    monkeypatch.setattr(example, "batches_at", lambda *args, **kw: given.extend(batches_at(*args, **kw)) or given)
    example.main()
    printed = capsys.readouterr().out

    assert [len(notes(1, 32)), len(notes(1, 33)), len(notes(2, 29)), len(notes(2, 30))] == [2, 0, 0, 3]
    first, second = numbers(1, range(30)), numbers(2, range(30, 80))
    check_each_token_comes_once(first, second)
    assert shares(first) == [60, 30, 10] and shares(second) == [20, 30, 50]
    check_loss_and_gradients(example, job=1, step=0)
    check_loss_and_gradients(example, job=2, step=60)
    check_the_validation_loss(example, trainers[1])
    check_the_spike_is_skipped(trainers[2])
    torch.testing.assert_close([batch.data for batch in sorted(given, key=lambda batch: batch.rank)], batches(4, [7]))
    check_the_guides_output(printed)


def test_the_guides_code_is_the_examples():
    """The guide may leave lines out where it has a blank line."""
    source = f"\n{tidy(EXAMPLE.read_text())}\n"
    blocks = [code for kind, code in FENCE.findall(GUIDE.read_text()) if kind.startswith("python")]
    parts = [tidy(part) for code in blocks for part in code.split("\n\n")]
    assert blocks and [part for part in parts if f"\n{part}\n" not in source] == []
