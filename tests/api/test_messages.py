"""Messages name their parameters in Python syntax or in command-line syntax."""

import ast
import inspect
import pickle
import string
from pathlib import Path

import pytest

import costheta as ct
from costheta.cli import format_option, get_option_names
from costheta.errors import Message, Parameter, ParameterError, render_message


@pytest.mark.parametrize(
    ("template", "python_text", "command_text"),
    [
        ("{min_score}", "min_score", "--min-score"),
        ("{k}", "k", "-k"),
        ("{on_zero='skip'}", 'on_zero="skip"', "--on-zero skip"),
        ("{replace=True}", "replace=True", "--replace"),
        ("{rating=False}", "rating=False", "--rating none"),
        ("{exclude}", "exclude", "exclude"),
    ],
)
def test_parameter_error_renders_both_syntaxes(template, python_text, command_text):
    error = pickle.loads(pickle.dumps(ParameterError(template)))
    assert (str(error), render_message(error, format_option)) == (python_text, command_text)


def test_message_keeps_user_text_literal():
    message = Message("{value} {hint}", value="{k} replace=True", hint=Parameter("user", "{id}"))
    nested = Message("In a: {error}", error=ValueError(message))
    assert render_message(nested, format_option) == "In a: {k} replace=True --user {id}"


def list_public_parameter_names():
    exports = [getattr(ct, name) for name in ct.__all__]
    methods = [
        method
        for export in filter(inspect.isclass, exports)
        for _, method in inspect.getmembers(export, inspect.isroutine)
    ]
    functions = [
        function
        for function in exports + methods
        if inspect.isfunction(function) or inspect.ismethod(function)
    ]
    return {name for function in functions for name in inspect.signature(function).parameters}


def iter_template_calls():
    for path in Path(ct.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            function_name = isinstance(node, ast.Call) and getattr(node.func, "id", None)
            if function_name in ("Message", "ParameterError") and path.name != "errors.py":
                yield f"{path.name}:{node.lineno}", node


def test_every_template_field_has_a_value_or_is_a_parameter():
    known_names = {*list_public_parameter_names(), *get_option_names(), *ct.__all__}
    calls = list(iter_template_calls())
    assert len(calls) > 50
    for location, call in calls:
        template = call.args[0]
        assert not isinstance(template, ast.JoinedStr), f"{location} has an f-string template"
        if isinstance(template, ast.Constant):
            fields = {field for _, field, _, _ in string.Formatter().parse(template.value) if field}
            values = {keyword.arg for keyword in call.keywords}
            unknown_names = {field.partition("=")[0] for field in fields - values} - known_names
            assert not unknown_names, location
