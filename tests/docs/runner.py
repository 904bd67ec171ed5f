"""Run Python and command examples, and compare their output with the documented output."""

import doctest
import os
import re
import shlex

import pytest

_OPTION_FLAGS = doctest.ELLIPSIS
_INSTALL_HINT = re.compile(r"pip install .?costheta\[")


def skip_for_missing_dependency(message):
    """Skip the test, or fail it if the environment is declared to have every dependency."""
    if os.environ.get("REQUIRE_ALL_EXAMPLES"):
        pytest.fail(message)
    pytest.skip(message)


def is_missing_dependency(error):
    if isinstance(error, ModuleNotFoundError):
        return not (error.name or "").startswith("costheta")
    return isinstance(error, ImportError) and _INSTALL_HINT.search(str(error)) is not None


class _ExampleRunner(doctest.DocTestRunner):
    def report_unexpected_exception(self, out, test, example, exc_info):
        if is_missing_dependency(exc_info[1]):
            skip_for_missing_dependency(str(exc_info[1]))
        super().report_unexpected_exception(out, test, example, exc_info)


def run_python_examples(code, name, namespace):
    """Run the doctests in `code`, and store the variables that they define in `namespace`."""
    test = doctest.DocTestParser().get_doctest(code, namespace, name, name, 0)
    report_lines = []
    runner = _ExampleRunner(verbose=False, optionflags=_OPTION_FLAGS)
    results = runner.run(test, out=report_lines.append, clear_globs=False)
    namespace.update(test.globs)
    assert results.attempted, f"{name} has a block with no example that runs."
    assert not results.failed, "".join(report_lines)


def run_command_example(command_line, expected_stdout, run_command):
    program, *arguments = shlex.split(command_line)
    assert program == "costheta", f"A console block may only run costheta; got {command_line!r}."
    result = run_command(*arguments)
    if result.status and _INSTALL_HINT.search(result.stderr):
        skip_for_missing_dependency(result.stderr)
    assert result.status == 0, f"{command_line}\n{result.stderr}"
    is_expected = doctest.OutputChecker().check_output(
        expected_stdout, result.stdout, _OPTION_FLAGS
    )
    assert is_expected, f"{command_line}\nExpected:\n{expected_stdout}Got:\n{result.stdout}"
