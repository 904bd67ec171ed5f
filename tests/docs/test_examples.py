"""Every example in the README, the docs and the docstrings prints its documented output."""

import ast
import re

import pytest

from tests.docs import pages
from tests.docs.runner import run_command_example, run_python_examples
from tests.support.paths import REPOSITORY_ROOT

EXECUTABLE_LANGUAGES = ("pycon", "console")
SOURCE_DIRECTORY = REPOSITORY_ROOT / "src"
DOCUMENTED_NODE_TYPES = (ast.Module, ast.ClassDef, ast.FunctionDef)


def iter_section_cases():
    """Yield the blocks of each `##` section, preceded by those of its page's introduction."""
    for path in pages.PAGE_PATHS:
        page_name = pages.get_page_name(path)
        introduction, *sections = path.read_text("utf-8").split("\n## ")
        setup_blocks = pages.find_code_blocks(introduction, EXECUTABLE_LANGUAGES)
        section_cases = [
            pytest.param(setup_blocks + blocks, id=f"{page_name}#{get_section_anchor(section)}")
            for section in sections
            if (blocks := pages.find_code_blocks(section, EXECUTABLE_LANGUAGES))
        ]
        if setup_blocks and not section_cases:
            yield pytest.param(setup_blocks, id=page_name)
        yield from section_cases


def get_section_anchor(section):
    return pages.to_anchor(section.partition("\n")[0])


def iter_docstring_cases():
    """Yield each docstring that has an example. Parsing avoids importing optional libraries."""
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py")):
        source = path.read_text("utf-8")
        if ">>>" not in source:
            continue
        module_path = path.relative_to(SOURCE_DIRECTORY).as_posix()
        for node in ast.walk(ast.parse(source)):
            docstring = isinstance(node, DOCUMENTED_NODE_TYPES) and ast.get_docstring(node)
            if docstring and ">>>" in docstring:
                yield pytest.param(docstring, id=f"{module_path}:{getattr(node, 'name', '')}")


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("blocks", list(iter_section_cases()))
def test_page_examples_print_documented_output(blocks, run_command, request):
    namespace = {}
    for block in blocks:
        if block.language == "pycon":
            run_python_examples(block.code, request.node.name, namespace)
            continue
        assert block.code.startswith("$ "), block.code
        for command_line, expected_stdout in pages.parse_command_examples(block.code):
            run_command_example(command_line, expected_stdout, run_command)


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("docstring", list(iter_docstring_cases()))
def test_docstring_examples_print_documented_output(docstring, request):
    run_python_examples(docstring, request.node.name, {})


@pytest.mark.parametrize("path", pages.PAGE_PATHS, ids=pages.get_page_name)
def test_page_has_no_example_outside_executable_blocks(path):
    for block in pages.find_code_blocks(path.read_text("utf-8")):
        if block.language not in EXECUTABLE_LANGUAGES:
            assert block.language in ("sh", "text"), block.code
            assert not re.search(r"^ *(>>>|\$) ", block.code, re.MULTILINE), block.code


def test_readme_and_sh_commands_are_executed_as_console_examples():
    all_markdown = "\n".join(path.read_text("utf-8") for path in pages.PAGE_PATHS)
    executed_commands = {
        command_line
        for block in pages.find_code_blocks(all_markdown, ["console"])
        for command_line, _ in pages.parse_command_examples(block.code)
    }
    readme_commands = re.findall(r"`(costheta .*?)`", pages.README_PATH.read_text("utf-8"))
    sh_commands = [
        command_line
        for block in pages.find_code_blocks(all_markdown, ["sh"])
        for command_line in re.findall(r"\bcostheta .*", block.code)
    ]
    assert readme_commands
    assert sh_commands
    assert {*readme_commands, *sh_commands} - executed_commands == set()
