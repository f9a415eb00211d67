"""The manual's code runs, prints what the manual says, and its links lead somewhere.

Each page of `docs/`, and the README, is one script: its `python` blocks run in order, as `__main__`, in a forked process
and an empty folder. What a block and its ranks print to standard output must be the `text` block that follows it, or
nothing if there is none. Runs of spaces count as one, and `...` stands for any text within a line. In a block that
opens with `text timings`, any percentage matches any other. A block that opens with `python no-run` is only compiled:
that is for code which needs other hardware or libraries.
"""

import multiprocessing
import os
import re
import signal
import sys
import types
from contextlib import suppress
from pathlib import Path

import pytest

from lightning_data import Trainer  # noqa: F401  (imported once, before the pages fork)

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
