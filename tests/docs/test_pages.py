"""The pages are consistent with each other, with the site configuration and with the source."""

import importlib
import re
import runpy
import tomllib

import pytest

from tests.docs import pages
from tests.support.paths import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "src" / "costheta"
API_DIRECTIVE = re.compile(r"^::: (\S+)", re.MULTILINE)

for_each_page = pytest.mark.parametrize("path", pages.PAGE_PATHS, ids=pages.get_page_name)


def find_anchors(path):
    markdown = pages.remove_code_blocks(path.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", markdown, re.MULTILINE)
    return [*map(pages.to_anchor, headings), *API_DIRECTIVE.findall(markdown)]


def iter_navigation_paths(entry):
    if isinstance(entry, str):
        yield pages.DOCS_DIRECTORY / entry
        return
    for child in entry.values() if isinstance(entry, dict) else entry:
        yield from iter_navigation_paths(child)


def read_all_pages(directory):
    return "\n".join(path.read_text("utf-8") for path in sorted(directory.glob("*.md")))


@for_each_page
def test_links_resolve_to_files_and_headings(path):
    markdown = pages.remove_code_blocks(path.read_text("utf-8"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", markdown):
        target_path = path.parent / target if target else path
        assert target_path.exists(), target
        assert not anchor or anchor in find_anchors(target_path), f"{target}#{anchor}"


@for_each_page
def test_cited_source_files_exist(path):
    for cited_path in re.findall(r"[\w./-]+/\w+\.(?:py|sh)\b", path.read_text("utf-8")):
        candidates = [REPOSITORY_ROOT / cited_path, PACKAGE_DIRECTORY / cited_path]
        assert any(candidate.exists() for candidate in candidates), cited_path


def test_navigation_lists_every_page_once():
    configuration = tomllib.loads((REPOSITORY_ROOT / "zensical.toml").read_text("utf-8"))
    navigation_paths = iter_navigation_paths(configuration["project"]["nav"])
    assert sorted(navigation_paths) == sorted(pages.DOCS_DIRECTORY.rglob("*.md"))


@pytest.mark.parametrize("module_name", ["costheta", "costheta.plot"])
def test_python_reference_includes_every_exported_name(module_name):
    reference = read_all_pages(pages.DOCS_DIRECTORY / "reference" / "python")
    exported_names = importlib.import_module(module_name).__all__
    expected = {f"{module_name}.{name}" for name in exported_names}
    assert expected - set(API_DIRECTIVE.findall(reference)) == set()


def test_command_reference_matches_help():
    generator = runpy.run_path(str(pages.DOCS_DIRECTORY / "generate_command_reference.py"))
    committed_page = generator["OUTPUT_PATH"].read_text("utf-8")
    assert committed_page == generator["render_command_reference"](), (
        "Run docs/generate_command_reference.py."
    )


def test_readme_figures_match_benchmark_rows():
    benchmarks = read_all_pages(pages.DOCS_DIRECTORY / "benchmarks")
    row_pattern = r"\| ([\d.]+ m?s) \| [^|]+ \| (\*\*[\d.]+x\*\*) \|"
    headline_rows = re.findall(row_pattern, pages.README_PATH.read_text("utf-8"))
    assert headline_rows
    for time, ratio in headline_rows:
        assert any(time in row and ratio in row for row in benchmarks.splitlines()), (time, ratio)
