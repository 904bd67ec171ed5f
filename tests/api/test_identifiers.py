"""Identifiers use standard technical terms. docs/internals/glossary.md lists those."""

import ast
import re
from pathlib import Path

from tests.support.paths import REPOSITORY_ROOT

# Everyday words and metaphors that have no technical sense here.
_DISCOURAGED_WORDS = """album asked blank buried climb doomed doubt facts flood folder found ladder
liking meaning mistake nominate ours partner patience photo picture piece rarity rival room rung
shortlist sieve slack some stranger survey sweep taste theirs usable wanted"""
# Released parameters and attributes.
RELEASED_NAMES = {"blank_rows", "folder", "holds_photos", "meaning", "photos"}


def iter_defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("test_"):
            yield node.name
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def find_discouraged_names(source):
    discouraged_words = set(_DISCOURAGED_WORDS.split())
    return {
        name
        for name in set(iter_defined_names(ast.parse(source))) - RELEASED_NAMES
        for word in map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
        if {word, word.removesuffix("s")} & discouraged_words
    }


def test_find_discouraged_names_reports_each_kind_of_definition():
    source = "class PhotoSet:\n  def f(self, wanted, folder): self.pieces = found_rows = roomy = 1"
    assert find_discouraged_names(source) == {"PhotoSet", "wanted", "pieces", "found_rows"}


def test_identifiers_contain_no_discouraged_word():
    paths = [
        path
        for directory in ("src", "tests", "benchmarks")
        for path in Path(REPOSITORY_ROOT, directory).rglob("*.py")
    ]
    assert len(paths) > 200
    names_by_path = {path: find_discouraged_names(path.read_bytes()) for path in paths}
    assert not {path.name: names for path, names in names_by_path.items() if names}
