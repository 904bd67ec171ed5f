"""Exception types, and messages that name parameters in Python or command-line syntax."""

import ast
import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self


class Parameter(NamedTuple):
    """A parameter that a message refers to, with the value that it suggests, if any."""

    name: str
    value: object = ...


type ParameterFormatter = Callable[[Parameter], str]


def format_python_parameter(parameter: Parameter) -> str:
    """Return `parameter` in Python syntax, such as `min_score` or `on_zero="skip"`."""
    if parameter.value is ...:
        return parameter.name
    if isinstance(parameter.value, str):
        return f'{parameter.name}="{parameter.value}"'
    return f"{parameter.name}={parameter.value!r}"


class Message(str):
    """A string that remembers which of its words are parameter names.

    It can be the argument of any exception, warning or log record. Its string value uses Python
    syntax, and the command renders the same message with its own option names.

    `template` is a literal `str.format` template, never an f-string, so that users' text is not
    parsed as a template. A field is replaced by its entry in `values`, where a `Parameter`, a
    `Message` or an exception is rendered recursively. A field without an entry is a parameter:

    | Field | Python | Command |
    | --- | --- | --- |
    | `{min_score}` | `min_score` | `--min-score` |
    | `{on_zero='skip'}` | `on_zero="skip"` | `--on-zero skip` |
    | `{replace=True}` | `replace=True` | `--replace` |
    """

    template: str
    values: Mapping[str, object]

    def __new__(cls, template: str, /, **values: object) -> Self:
        """Render `template` in Python syntax, and keep it for other renderings."""
        text = _MessageFormatter(format_python_parameter).vformat(template, (), values)
        message = super().__new__(cls, text)
        message.template = template
        message.values = values
        return message

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, object]]:
        """Return the constructor's arguments, since errors on Dask workers are pickled."""
        return (self.template,), dict(self.values)


def render_message(message: object, format_parameter: ParameterFormatter) -> str:
    """Return the text of a string or an exception, with `format_parameter` applied."""
    if isinstance(message, BaseException) and len(message.args) == 1:
        argument = message.args[0]
        message = argument if isinstance(argument, Message) else message
    if isinstance(message, Message):
        return _MessageFormatter(format_parameter).vformat(message.template, (), message.values)
    return str(message)


class _MessageFormatter(string.Formatter):
    def __init__(self, format_parameter: ParameterFormatter) -> None:
        self._format_parameter = format_parameter

    def get_field(self, field_name: str, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, str]:
        if field_name in kwargs:
            value = kwargs[field_name]
        else:
            name, _, literal = field_name.partition("=")
            value = Parameter(name, ast.literal_eval(literal) if literal else ...)
        if isinstance(value, Parameter):
            value = self._format_parameter(value)
        elif isinstance(value, Message | BaseException):
            value = render_message(value, self._format_parameter)
        return value, field_name


class ParameterError(ValueError):
    """An argument is invalid. The message names the parameter, the value and the remedy.

    The arguments are those of `Message`:
    `ParameterError("{k} must be at least 1; got {value!r}.", value=k)`.
    """

    def __init__(self, template: str, /, **values: object) -> None:
        """Build the message from `template` and `values`, unless it is already a `Message`."""
        super().__init__(template if isinstance(template, Message) else Message(template, **values))


class ZeroVectorError(ValueError):
    """A vector has norm 0, so its cosine is undefined."""


class TooLargeError(MemoryError):
    """A result would not fit in memory. The message names a call whose result does."""


class DamagedError(ValueError):
    """A file of a saved directory is missing, truncated or modified."""

    def __init__(self, directory: object, reason: str) -> None:
        """Record the saved `directory` and the `reason` why it cannot be read."""
        super().__init__(directory, reason)

    def __str__(self) -> str:
        """Return the directory, the reason and the remedy."""
        return "{} is damaged: {}. Restore it from a copy, or build it again.".format(*self.args)
