"""The manual's code runs, prints what the manual says, and its links lead somewhere.

Each page of `docs/`, and the README, is one script: its `python` blocks run in order, as `__main__`, in a forked
process and an empty folder. If the next block after one is a `text` block, it must hold what the code and its ranks
print to standard output. If not, they must print nothing. Runs of spaces count as one, and `...` stands for any text
within a line. In a block that opens with `text timings`, any percentage matches any other. A block that opens with
`python no-run` is only compiled: that is for code which needs other hardware or libraries.
"""

import ast
import multiprocessing
import os
import re
import signal
import sys
import types
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import lightning_data
from tests.kit import Ids, Recorder, trainer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def examples(page):
    """The line and code of each block that runs, and a pattern for what it prints."""
    text = page.read_text()
    blocks = list(FENCE.finditer(text))
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        if block[1].startswith("python"):
            line = text.count("\n", 0, block.start()) + 1
            code = compile("\n" * line + block[2], str(page), "exec")
            if block[1] != "python no-run":
                shown = following is not None and following[1].startswith("text")
                yield line, code, pattern(following[2], following[1] == "text timings") if shown else ""


def tidy(text):
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("[Gloo]"))  # some versions of gloo print


def pattern(text, timings):
    exact = ".*".join(map(re.escape, tidy(text).split("...")))
    return re.sub(r"\d+%", r"\\d+%", exact) if timings else exact


def run(blocks, folder):
    os.setpgid(0, 0)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = ["example.py"]
    for line, code, _ in blocks:
        with (folder / f"{line}.out").open("a", buffering=1) as sys.stdout:
            exec(code, vars(main))
    sys.stdout = sys.__stdout__


def check(page, folder):
    blocks = list(examples(page))
    script = multiprocessing.get_context("fork").Process(target=run, args=(blocks, folder))
    script.start()
    try:
        script.join(100)
        assert script.exitcode == 0, f"The code of {page.name} failed or hung. Its traceback is on standard error."
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(script.pid, signal.SIGKILL)
    for line, _, wanted in blocks:
        printed = (folder / f"{line}.out").read_text()
        assert re.fullmatch(wanted, tidy(printed)), f"The block at {page.name}:{line} printed:\n{printed}"


def broken_links(page):
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", page.read_text())):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        if not file.exists() or (anchor and anchor not in anchors(file)):
            yield target


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_prints_what_the_page_shows(page, tmp_path_factory):
    check(page, tmp_path_factory.mktemp("printed"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nprint(1)\n```\n```text\n2\n```", "page.md:1 printed"),
        ("```python\nprint(1)\n```", "page.md:1 printed"),
        ("```python\nprint('1 a\\nb')\n```\n```text\n1 ...\n```", "page.md:1 printed"),
        ("```python\nprint('1%')\n```\n```text\n2%\n```", "page.md:1 printed"),
        ("```python\nprint('1% 3')\n```\n```text timings\n2% 4\n```", "page.md:1 printed"),
        ("```python\n1 / 0\n```", "failed"),
    ],
)
def test_a_wrong_page_fails(text, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=complaint):
        check(page, tmp_path)


def test_links_resolve():
    assert [f"{page.name}: {target}" for page in PAGES for target in broken_links(page)] == []


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text("# A `title`\n[a](#a-title) [b](page.md#other) [c](gone.md)")
    assert list(broken_links(page)) == ["page.md#other", "gone.md"]


def source():
    files = sorted((ROOT / "lightning_data").rglob("*.py"))
    return [(file, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]


def literals(*nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def quoted_messages():
    cells = re.findall(r"^\|([^|]*)\|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    return re.findall(r'"([^"]+)"', " ".join(cells))


def test_each_quoted_message_is_in_the_source():
    nodes = [node for _, node in source()]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = "\n".join(literals(*set(nodes) - docstrings))
    assert [quote for quote in quoted_messages() if quote not in texts] == []


def test_each_message_is_quoted():
    """That is, each sentence which is written out in a call of `warn` or of an exception's class."""
    quotes, missing = quoted_messages(), []
    for file, node in source():
        if isinstance(node, ast.Call) and re.search(r"(warn|Error|Misconfiguration)$", ast.unparse(node.func)):
            text = "\n".join(literals(*ast.walk(node)))
            if len(text.split()) >= 10 and not any(quote in text for quote in quotes):
                missing.append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert missing == []


def test_the_api_page_has_each_name_option_and_key():
    text = (ROOT / "docs/api.md").read_text()
    sections = dict(re.findall(r"^## `(\w+)`\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE))
    assert [name for name in lightning_data.__all__ if "```python\n" not in sections.get(name, "")] == []
    (run := trainer(1)).test(Recorder(), DataLoader(Ids(1)))
    rows = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)\|", text, re.MULTILINE)))
    assert {field.name for field in fields(lightning_data.DataOptions)} | set(run.data_report()[0]) <= set(rows)
