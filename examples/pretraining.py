"""Pre-trains a tiny Llama on parquet and jsonl files, with three sources that are packed and mixed by tokens.

A job on two ranks is killed. Three ranks resume it with new weights and meet a spike in the loss, which a third job
skips. docs/pretraining.md explains it. It writes its own corpus, and needs pyarrow, tokenizers and transformers.
"""

import csv
import json
import logging
import os
import random
import signal
import string
import tempfile
import warnings
from functools import partial
from glob import glob
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from tokenizers import ByteLevelBPETokenizer
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lightning_data import DataOptions, FileStream, Trainer, batches_at, mix, pack

# Leave out Lightning's start-up lines, its advice, and torch's warnings about Lightning's own code.
for package in ("pytorch_lightning", "lightning_fabric"):
    logging.getLogger(package).setLevel(logging.WARNING)
warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|exists and is not empty)")
os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers are the parallelism

SETTINGS = {"accelerator": "cpu", "strategy": "ddp_fork", "enable_progress_bar": False, "enable_model_summary": False}


# The corpus and the tokenizer, which you would have already. The sources' documents differ much in length.


def story():
    words = (["the cat", "a dog", "my aunt"], ["sees", "follows", "feeds"], ["a bird.", "the goat.", "nobody."])
    return " ".join(random.choice(each) for _ in range(random.randint(10, 40)) for each in words)


def program():
    return "".join("{} = {}({}, {})\n".format(*random.sample("abcdxyz", 4)) for _ in range(random.randint(4, 8)))


def sums():
    pairs = [(random.randrange(10), random.randrange(10)) for _ in range(4)]
    return ", ".join(f"{a}+{b}={a + b}" for a, b in pairs)


def write_corpus():
    web = [story() for _ in range(1200)]
    code = [program() for _ in range(1800)]
    math = [sums() for _ in range(3000)]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(web + code + math, vocab_size=400, special_tokens=["<eos>"], show_progress=False)
    trained.save("tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", eos_token="<eos>").save_pretrained("tokenizer")

    math[1080] = "".join(random.choices(string.ascii_uppercase, k=600))  # the junk that makes the spike
    for folder in ("web", "code", "math", "valid"):
        os.mkdir(folder)
    for part in range(2):
        pq.write_table(pa.table({"text": web[part::2]}), f"web/{part}.parquet", row_group_size=100)
    for folder, texts in {"code": code, "math": math, "valid": [story() for _ in range(24)]}.items():
        for part in range(12):
            Path(folder, f"{part}.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts[part::12]))


# The data.


def read_jsonl(path):
    with open(path) as file:
        for line in file:
            yield json.loads(line)["text"]


def read_parquet(part):
    path, group = part
    yield from pq.ParquetFile(path).read_row_group(group, columns=["text"])["text"].to_pylist()


def row_groups(paths):
    return [(path, group) for path in paths for group in range(pq.read_metadata(path).num_row_groups)]


def tokenize(tokenizer, text):
    return tokenizer.encode(text) + [tokenizer.eos_token_id]


def train_loader(tokenizer, weights, batch_size):
    stream = partial(FileStream, transform=partial(tokenize, tokenizer), shuffle=True, buffer_size=20, repeat=True)
    sources = {
        "web": stream(row_groups(sorted(glob("web/*.parquet"))), read_parquet),
        "code": stream(sorted(glob("code/*.jsonl")), read_jsonl),
        "math": stream(sorted(glob("math/*.jsonl")), read_jsonl),
    }
    rows = {name: pack(documents, 64) for name, documents in sources.items()}
    return DataLoader(mix(rows, weights), batch_size=batch_size, num_workers=2)


# The model.


class LanguageModel(pl.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **sizes))
        self.window = []

    def forward(self, batch):
        inputs = {key: batch[key] for key in ("input_ids", "position_ids", "labels")}
        total = self.llama(**inputs, use_cache=False, num_items_in_batch=1).loss  # a sum, not a mean
        return total, (batch["labels"] != -100).sum()

    def training_step(self, batch):
        total, tokens = self(batch)
        self.window.append(torch.stack([total.detach(), tokens]))
        return total

    def on_before_optimizer_step(self, optimizer):
        total, tokens = self.trainer.strategy.reduce(sum(self.window), reduce_op="sum")
        self.window.clear()
        scale = self.trainer.world_size * self.trainer.accumulate_grad_batches / tokens
        for parameter in self.parameters():
            parameter.grad *= scale
        self.log("loss", total / tokens)

    def validation_step(self, batch):
        total, tokens = self(batch)
        self.log("val_loss", total / max(tokens, 1), batch_size=int(tokens), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


# The jobs.


class Failure(pl.Callback):
    """Stands for a machine that fails."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 33 and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def make_trainer(devices, max_steps=80, folder="run", **options):
    return Trainer(
        devices=devices,
        max_steps=max_steps,
        accumulate_grad_batches=2,
        check_val_every_n_epoch=None,
        val_check_interval=80,  # batches, so 40 steps
        callbacks=ModelCheckpoint(folder, "{step}", every_n_train_steps=10, save_top_k=-1),
        logger=CSVLogger("logs"),
        log_every_n_steps=1,
        **options,
        **SETTINGS,
    )


def logged_losses():
    with open(max(glob("logs/*/version_*/metrics.csv"))) as file:  # the latest job
        return {int(row["step"]): float(row["loss"]) for row in csv.DictReader(file) if row["loss"]}


def main():
    pl.seed_everything(0)
    write_corpus()
    tokenizer = AutoTokenizer.from_pretrained("tokenizer")  # a folder, or a name on the Hub
    model = LanguageModel(len(tokenizer))
    held_out = FileStream(sorted(glob("valid/*.jsonl")), read_jsonl, transform=partial(tokenize, tokenizer))
    valid = DataLoader(pack(held_out, 64), batch_size=8)

    loader = train_loader(tokenizer, [60, 30, 10], batch_size=6)
    trainer = make_trainer(devices=2)
    trainer.callbacks.append(Failure())
    try:
        trainer.fit(model, loader, valid)
    except (ProcessExitedException, ProcessRaisedException):
        print("killed at step 33", flush=True)

    loader = train_loader(tokenizer, [20, 30, 50], batch_size=4)
    trainer = make_trainer(devices=3)
    trainer.fit(model, loader, valid, ckpt_path="run/step=30.ckpt")
    print(trainer.data_report(), flush=True)

    losses = logged_losses()
    spike = [step for step in losses if losses[step] > 1.25 * losses.get(step - 10, float("inf"))]
    start, steps = spike[0] - 1, spike[-1] - spike[0] + 3  # with one more on each side
    print(f"loss from step {start}:", *(f"{losses[start + i]:.1f}" for i in range(steps)), flush=True)

    trainer = make_trainer(devices=3, data=DataOptions(skip_steps={start: steps}))
    trainer.fit(model, loader, valid, ckpt_path=f"run/step={start // 10 * 10}.ckpt")
    losses = logged_losses()
    print(f"with skip_steps={{{start}: {steps}}}:", *(f"{losses[start + i]:.1f}" for i in range(steps)), flush=True)

    documents = [tokenize(tokenizer, text) for text in read_jsonl("code/0.jsonl")]
    rows = pack(documents, 64, lengths=[len(document) for document in documents])
    loader = DataLoader(rows, batch_size=2, shuffle=True)
    make_trainer(devices=2, max_steps=10, folder="indexed").fit(model, loader, valid)
    for batch in batches_at(loader, "indexed/step=10.ckpt", step=7):
        print(batch.rank, batch.indices, repr(tokenizer.decode(batch.data["input_ids"][0, :6])))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
