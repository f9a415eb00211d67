"""`FileStream` under `pack`, beside Hugging Face streaming on the same files and litdata on its own copy.

Each contender is written as its own documentation has it, and feeds a plain loop that does nothing. litdata calls out
by default, so run this through `make bench-pretraining`, which leaves it no network.
"""

import gc
import json
import os
import pickle
import tempfile
import time
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.sampling import in_new_process
from lightning_data import DataConnector, FileStream, pack

DOCUMENTS, VOCABULARY = int(os.environ.get("DOCUMENTS", 8000)), 16_384
FILES = 20  # with fewer than 10 for each worker, a shuffled stream of datasets 5.2.0 raises when it is resumed
LENGTH, BATCH, WORKERS, OTHER_WORKERS = 2048, 8, 2, 3
BUFFER = 1000  # Hugging Face's default
LATE = 0.7  # of a pass. Much later, the last documents are in the buffers already
MANY_FILES, ITEMS, TOKENS = 100_000, 7, 32  # a file has so many items of so many tokens


def texts():
    """Yields prose of 50,000 made-up words with Zipf's frequencies. The documents' lengths are log-normal."""
    rng = np.random.default_rng(0)
    syllables = [first + vowel + last for first in "bcdfghlmnprstvw" for vowel in "aeiou" for last in ("", *"nrs")]
    ranks = np.arange(1, 50_001)
    words = ["".join(rng.choice(syllables, 1 + int(np.log(rank) / 4.5))) for rank in ranks]
    words, shares = np.array([",", ".", *words[2:]], object), np.cumsum(1 / (ranks + 2.7))
    for size in rng.lognormal(np.log(200), 0.8, DOCUMENTS).astype(int) + 1:
        chosen = words[shares.searchsorted(rng.random(size) * shares[-1])]
        yield " ".join(chosen).replace(" ,", ",").replace(" .", ".")


def write_corpus(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tokenizers import ByteLevelBPETokenizer

    documents = [{"number": number, "text": text} for number, text in enumerate(texts())]
    for at in range(FILES):
        own = documents[at::FILES]
        pq.write_table(pa.Table.from_pylist(own), folder / f"{at}.parquet")
        (folder / f"{at}.jsonl").write_text("".join(json.dumps(document) + "\n" for document in own))
    trained = ByteLevelBPETokenizer()
    sample = (document["text"] for document in documents[:4000])
    trained.train_from_iterator(sample, VOCABULARY, show_progress=False, special_tokens=["<pad>"])
    trained.save(str(folder / "tokenizer.json"))


@cache
def corpus():
    """Writes it in another process, because a tokenizer that has used threads turns them off in forked workers."""
    temporary = tempfile.TemporaryDirectory()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=temporary.name, LITDATA_DISABLE_VERSION_CHECK="1")
    os.environ.update(
        DATA_OPTIMIZER_CACHE_FOLDER=f"{temporary.name}/chunks",
        DATA_OPTIMIZER_DATA_CACHE_FOLDER=f"{temporary.name}/data",
    )
    in_new_process(write_corpus, Path(temporary.name))
    return temporary


def paths(suffix):
    return [f"{corpus().name}/{at}.{suffix}" for at in range(FILES)]


@cache
def tokenizer():
    path = f"{corpus().name}/tokenizer.json"
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_file=path)


def ended(tokens, number):
    """Gives each document an end token of its own, by which it is counted in the rows."""
    tokens.append(VOCABULARY + number)
    return tokens


def tokenize(document):
    return ended(tokenizer()(document["text"])["input_ids"], document["number"])


def tokenize_directly(document):
    (encoding,) = tokenizer().backend_tokenizer.encode_batch_fast([document["text"]])
    return ended(encoding.ids, document["number"])


def tokenize_batch(columns):
    return {"input_ids": list(map(ended, tokenizer()(columns["text"])["input_ids"], columns["number"]))}


def read(path):
    if path.endswith(".jsonl"):
        with open(path) as file:
            yield from map(json.loads, file)
    else:
        import pyarrow.parquet as pq

        for batch in pq.ParquetFile(path).iter_batches(1000):
            yield from batch.to_pylist()


def read_tokens(path):
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(path).iter_batches(250):
        yield from tokenize_batch(batch.to_pydict())["input_ids"]


def packed(stream, workers):
    return DataConnector().prepare_dataloader(DataLoader(pack(stream, LENGTH), BATCH, num_workers=workers))


def ours(workers=WORKERS, suffix="parquet", read=read, transform=tokenize):
    return packed(FileStream(paths(suffix), read, transform=transform, shuffle=True, buffer_size=BUFFER), workers)


def group(columns):
    """As in transformers' `run_clm.py`, it drops the tokens of a batch that do not fill a row."""
    tokens = list(chain.from_iterable(columns["input_ids"]))
    return {"input_ids": [tokens[at : at + LENGTH] for at in range(0, len(tokens) - LENGTH + 1, LENGTH)]}


def hugging_face(workers=WORKERS, suffix="parquet", with_format=False):
    """Its rows become tensors through transformers' collator, or through `with_format`, which is much slower."""
    from datasets import load_dataset
    from datasets.distributed import split_dataset_by_node
    from torchdata.stateful_dataloader import StatefulDataLoader
    from transformers import default_data_collator

    stream = load_dataset(suffix.replace("jsonl", "json"), data_files=paths(suffix), split="train", streaming=True)
    stream = split_dataset_by_node(stream.shuffle(seed=0, buffer_size=BUFFER), rank=0, world_size=1)
    stream = stream.map(tokenize_batch, batched=True, remove_columns=["number", "text"]).map(group, batched=True)
    if with_format:
        return StatefulDataLoader(stream.with_format("torch"), BATCH, num_workers=workers)
    return StatefulDataLoader(stream, BATCH, num_workers=workers, collate_fn=default_data_collator)


def token_tensors(path):
    for tokens in read_tokens(path):
        yield torch.tensor(tokens, dtype=torch.int32)


@cache
def conversion():
    """Writes litdata's copy, and returns the seconds that took. It forks, so that it is not charged our imports."""
    from litdata import TokensLoader, optimize

    settings = {"chunk_size": LENGTH * 8012, "num_workers": WORKERS, "start_method": "fork", "verbose": False}
    started = time.perf_counter()
    optimize(token_tensors, paths("parquet"), f"{corpus().name}/litdata", item_loader=TokensLoader(), **settings)
    return time.perf_counter() - started


def litdata(workers=WORKERS):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    conversion()
    dataset = StreamingDataset(f"{corpus().name}/litdata", item_loader=TokensLoader(LENGTH), shuffle=True)
    return StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers)


BASELINE = "Hugging Face"
CONTENDERS = {
    BASELINE: hugging_face,
    "ours": ours,
    "ours with encode_batch_fast": partial(ours, transform=tokenize_directly),
    "ours tokenising in read": partial(ours, read=read_tokens, transform=None),
    "Hugging Face with_format": partial(hugging_face, with_format=True),
    "litdata": litdata,
}
RESUMED = (BASELINE, "ours", "ours tokenising in read", "litdata")


def tokens_in(batch):
    return batch if torch.is_tensor(batch) else batch["input_ids"]


def speed(make):
    """Returns the tokens a second of one pass, with the start of its workers and without padding."""
    tokenizer()  # so that workers inherit it
    loader = make()
    gc.collect()
    started = time.perf_counter()
    return sum(int(tokens_in(batch).count_nonzero()) for batch in loader) / (time.perf_counter() - started)


def documents_in(batches):
    return [token - VOCABULARY for tokens in map(tokens_in, batches) for token in tokens[tokens >= VOCABULARY].tolist()]


@cache
def interrupted(name):
    """Returns the pickled state late in a pass, the documents before it, and those that followed without a resume."""
    tokenizer()
    loader, before = CONTENDERS[name](), []
    batches = iter(loader)
    while len(before) < LATE * DOCUMENTS:
        before += documents_in([next(batches)])
    state = pickle.dumps(loader.state_dict())
    return state, before, documents_in(iter(partial(next, batches, None), None))  # `iter(batches)` may start anew


def resumed(make, state):
    loader = make()
    loader.load_state_dict(pickle.loads(state))
    return loader


def first_batch_after(make, state):
    """Returns the seconds from building the loader to the first batch of its resume."""
    gc.collect()
    started = time.perf_counter()
    next(batches := iter(resumed(make, state)))
    seconds = time.perf_counter() - started
    del batches  # only now, since stopping the workers takes time
    return seconds


def files():
    speeds, results = {name: speed(make) for name, make in CONTENDERS.items()}, {}
    for name, own in speeds.items():
        results[f"files: {name}, million tokens a second"] = own / 1e6
        if name != BASELINE:
            results[f"files: {name}, its speed / {BASELINE}'s"] = own / speeds[BASELINE]
    results[f"files: ours, its speed / {BASELINE}'s with_format"] = speeds["ours"] / speeds["Hugging Face with_format"]
    theirs, own = (speed(partial(make, suffix="jsonl")) for make in (hugging_face, ours))
    results[f"files: ours, its speed / {BASELINE}'s, on jsonl"] = own / theirs
    results["files: litdata, seconds to convert, once"] = conversion()
    waits = {name: first_batch_after(CONTENDERS[name], interrupted(name)[0]) for name in RESUMED}
    for name, seconds in waits.items():
        results[f"files: {name}, seconds to the first batch after a late resume"] = seconds
        if name != "ours":
            results[f"files: {name}, that time / ours"] = seconds / waits["ours"]
    return results


def losses():
    """Counts the documents whose end came never, or more than once, in a pass."""
    results = {}
    for name in RESUMED:
        state, before, rest = interrupted(name)
        runs = {"uninterrupted": rest}
        for workers in (WORKERS, OTHER_WORKERS):
            try:
                runs[f"resumed on {workers} workers"] = documents_in(resumed(partial(CONTENDERS[name], workers), state))
            except AssertionError as error:  # as `StatefulDataLoader` refuses
                print(f"losses: {name} refuses to resume on {workers} workers: {error!r}", flush=True)
        for run, after in runs.items():
            counts = np.bincount(before + after, minlength=DOCUMENTS)
            results[f"losses: {name}, {run}, lost of {DOCUMENTS}"] = int((counts == 0).sum())
            results[f"losses: {name}, {run}, repeated"] = int((counts - 1).clip(0).sum())
    return results


def read_nothing(name):
    """Stands for a tiny file, so that only our own work for each file is timed."""
    return [[1] * TOKENS for _ in range(ITEMS)]


def many(workers=WORKERS):
    names = [f"corpus/part-{number:06}.jsonl" for number in range(MANY_FILES)]
    return packed(FileStream(names, read_nothing, shuffle=True), workers)


def states_after(loader, *steps):
    return [pickle.dumps(loader.state_dict()) for step, _ in enumerate(islice(loader, max(steps)), 1) if step in steps]


@cache
def early_and_late():
    steps = MANY_FILES * ITEMS * TOKENS // (LENGTH * BATCH)
    return states_after(many(), round(0.01 * steps), round(0.9 * steps))


def many_files():
    early, late = states = early_and_late()
    first, second = (first_batch_after(many, state) for state in states)
    (redealt,) = states_after(resumed(partial(many, OTHER_WORKERS), early), OTHER_WORKERS)
    return {
        "many_files: seconds to the first batch after a resume at 1% of 100,000": first,
        "many_files: that time at 90% / at 1%": second / first,
        "many_files: kB of state for each reader, at 1%": len(early) / WORKERS / 1000,
        "many_files: kB of state for each reader, at 90%": len(late) / WORKERS / 1000,
        "many_files: kB of state for each reader, at 1% on other workers": len(redealt) / OTHER_WORKERS / 1000,
    }
