"""Discover the Markdown pages, and parse their sections and code blocks."""

import re
from typing import NamedTuple

from tests.support.paths import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
README_PATH = REPOSITORY_ROOT / "README.md"
PAGE_PATHS = [README_PATH, *sorted(DOCS_DIRECTORY.rglob("*.md"))]

_CODE_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_COMMAND_EXAMPLE = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


class CodeBlock(NamedTuple):
    language: str
    code: str


def get_page_name(path):
    return path.relative_to(REPOSITORY_ROOT).as_posix()


def find_code_blocks(markdown, languages=None):
    """Return the fenced code blocks in order, optionally only those in `languages`."""
    blocks = [CodeBlock(language, code) for _, language, code in _CODE_BLOCK.findall(markdown)]
    return [block for block in blocks if languages is None or block.language in languages]


def remove_code_blocks(markdown):
    return _CODE_BLOCK.sub("", markdown)


def parse_command_examples(console_code):
    """Return the (command line, expected stdout) pairs of a `console` block."""
    return _COMMAND_EXAMPLE.findall(console_code)


def to_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
