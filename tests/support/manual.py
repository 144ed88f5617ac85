"""Reads the README and the pages of the manual."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/README.md"))]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in _PATHS}
_FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.S | re.M)


class Block(NamedTuple):
    page: str
    line: int
    """That of the opening fence."""
    language: str
    text: str


def blocks(*languages, page=None):
    """The fenced blocks in those languages, or in any, of one page or of all."""
    return [
        Block(name, PAGES[name].count("\n", 0, match.start()) + 1, *match.groups())
        for name in ([page] if page else PAGES)
        for match in _FENCE.finditer(PAGES[name])
        if not languages or match[1] in languages
    ]


def programs():
    """The Python examples, each as its blocks. A block continues its page's last example, unless it imports torch."""
    found = []
    for block in blocks("python"):
        if not found or found[-1][0].page != block.page or "import torch" in block.text.splitlines():
            found.append([])
        found[-1].append(block)
    return found


def prose(page):
    return _FENCE.sub("", PAGES[page])


def spans(text):
    """What stands between backticks."""
    return re.findall(r"`([^`]+)`", text)


def words_in_code(*pages):
    """The identifiers and `--options` in the code spans and blocks of `pages`."""
    code = [text for page in pages for text in (*spans(prose(page)), *(block.text for block in blocks(page=page)))]
    return set(re.findall(r"--[a-z][\w-]*|\w+", " ".join(code)))


def links(text):
    return re.findall(r"\]\(([^)\s]+)\)", text)


def anchors(page):
    """Those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def rows(page, first_heading):
    """The cells of each row, in the tables whose first column has that heading."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n\|[-:|]+\n((?:\|.*\n)+)", PAGES[page], re.M)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for table in tables for row in table.splitlines()]
