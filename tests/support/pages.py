"""The README and docs/, taken apart."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    is_nested: bool  # in a list


class Page:
    def __init__(self, path):
        self.path, self.name = path, str(path.relative_to(ROOT))
        self.text = path.read_text(encoding="utf-8")
        self.prose = _FENCE.sub("", self.text)
        self.blocks = [Block(it[2], textwrap.dedent(it[3]), bool(it[1])) for it in _FENCE.finditer(self.text)]
        self.spans = re.findall(r"`([^`]+)`", self.prose)

    @property
    def anchors(self):
        """As GitHub makes them."""
        headings = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    @property
    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", self.prose))

    def commands(self):
        """The words of each shell command in a block, without the variables that are set before it."""
        for block in self.blocks:
            lines = block.text.replace("\\\n", " ").splitlines()
            if block.language != "sh":
                lines = [line[2:] for line in lines if line.startswith("$ ")]
            for line in lines:
                lexer = shlex.shlex(line, posix=True, punctuation_chars="&|;>")
                lexer.whitespace_split, words = True, []
                for word in (*lexer, ";"):
                    if word.strip("&|;>"):
                        words += [word] if words or not re.match(r"[A-Z_]+=", word) else []
                    elif words:
                        yield words
                        words = []


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


def page_named(name):
    return next(page for page in PAGES if page.path.name == name)
