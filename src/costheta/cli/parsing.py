"""The command-line syntax of vectors, columns and filters."""

import re
from typing import TYPE_CHECKING, Any

from costheta.errors import ParameterError

if TYPE_CHECKING:
    import polars as pl

    from costheta.datasets.dataset import Dataset

_VECTOR_PATTERN = re.compile(
    r"(?=.*\d)(?:[-+\N{MINUS SIGN}\d.,;\s()\[\]]|(?<=[\d.])[eE]|inf|nan)+", re.DOTALL
)
_WEIGHTED_COLUMN_PATTERN = re.compile(r"(.+?)\s*[=:^]\s*([-+\d.eE]+)\s*")
_OPERATOR_PATTERN = re.compile(r"(?<=.)(?:==|!=|<=|>=|=|<|>)")
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+|,\d\d?)?")
_RANGE_PATTERN = re.compile(r"(-?\d[^.]*(?:\.\d+)?)?\s*\.\.\s*(-?\d[^.]*(?:\.\d+)?)?")


def is_vector_literal(text: str, min_dimension_count: int = 1) -> bool:
    """Return whether `text` is at least `min_dimension_count` numbers and their punctuation."""
    if not _VECTOR_PATTERN.fullmatch(text):
        return False
    return len(re.findall(r"[^,;\s()\[\]]+", text)) >= min_dimension_count


def is_image_path(text: str) -> bool:
    """Return whether `text` is the path of an image, or has the suffix of one."""
    from costheta.io.images import IMAGE_SUFFIXES, is_image_file

    return text.lower().endswith(tuple(IMAGE_SUFFIXES)) or is_image_file(text)


def parse_vector(text: str, remedy_suffix: str = "") -> list[float]:
    """Parse numbers that are separated by commas or spaces, optionally in brackets."""
    body = text.replace("\N{MINUS SIGN}", "-").strip().lstrip("[(").rstrip(")]")
    body = body.strip().removesuffix(",")
    # "1,5 2,5" may have decimal commas, so spaces are separators only if there is no comma.
    tokens = body.split(",") if "," in body else body.split()
    try:
        return [float(token) for token in tokens or [""]]
    except ValueError:
        raise ValueError(
            f"{text.strip()!r} is not a vector. Write numbers with commas between them and a point "
            f"for decimals, such as 0.5,1,-2{remedy_suffix}."
        ) from None


def parse_language(name: str) -> str | None:
    """Return the `language` argument for `--language`."""
    return None if name.lower() == "none" else name


def parse_stop_words(text: str | None) -> str | list[str] | None:
    """Parse the name of a language, or comma-separated words."""
    import Stemmer

    return text if text is None or text.lower() in Stemmer.algorithms() else text.split(",")


def parse_dataset_columns(
    options: list[str] | None, dataset: "Dataset", option_name: str = "--on"
) -> dict[str, float] | None:
    """Return `parse_column_weights` for `dataset`, which errors name, or `None` without options."""
    if not options:
        return None
    if not dataset.has_columns:
        raise ValueError(
            f"{dataset.name} has no columns, such as {options[0]!r}. Omit the option that names it."
        )
    frame = dataset.schema_frame if dataset.collection is not None else dataset.padded_frame
    try:
        return parse_column_weights(options, frame, option_name)
    except ValueError as error:
        raise ParameterError("In {name}: {error}", name=dataset.name, error=error) from None


def parse_column_types(options: list[str] | None) -> dict[str, str]:
    """Return the type of each column in options such as `ref=code,town=category`."""
    types: dict[str, str] = {}
    for option in options or []:
        # A type has no comma, but a column's name may.
        items = re.findall(r"(.+?)=\s*(\w+)\s*(?:,|$)", option)
        if not items or not re.search(r"=\s*\w+\s*,?$", option):
            raise ParameterError(
                "{types} must be COLUMN=TYPE, such as ref=code; got {value!r}.", value=option
            )
        types |= {name.strip(): type_name for name, type_name in items}
    return types


def parse_column_weights(
    options: list[str], frame: "pl.DataFrame", option_name: str = "--on"
) -> dict[str, float]:
    """Return the weight of each column in options such as `title=2,description`."""
    from costheta.tables.columns import find_column, find_matching_columns

    weights: dict[str, float] = {}
    for option in options:
        # A column's own name may contain a comma or an equals sign.
        names = option, _parse_weighted_column(option)[0]
        is_single_column = any(find_matching_columns(frame, name) for name in names)
        for item in [option] if is_single_column else filter(str.strip, option.split(",")):
            is_name = find_matching_columns(frame, item)
            name, weight = (item, 1.0) if is_name else _parse_weighted_column(item)
            if (column := find_column(frame, name)) in weights:
                raise ValueError(f"{option_name} names {column!r} twice. Name it once.")
            weights[column] = weight
    return weights


def _parse_weighted_column(text: str) -> tuple[str, float]:
    match = _WEIGHTED_COLUMN_PATTERN.fullmatch(text)
    try:
        return (match[1], float(match[2])) if match else (text, 1.0)
    except ValueError:
        return text, 1.0


def parse_where(options: list[str], frame: "pl.DataFrame") -> dict[str, dict[str, Any]]:
    """Return the `where` argument for options such as `kind=a,b`, `price<50` and `year=1..5`."""
    from costheta.tables.columns import find_column, find_matching_columns

    where: dict[str, dict[str, Any]] = {}
    for option in options:
        if not (matches := list(_OPERATOR_PATTERN.finditer(option))):
            raise ValueError(
                f"--where {option!r} is not a condition. Write one such as category=phone, or "
                '"price<50" in quotes, which hide < and > from the shell.'
            )
        # A column's own name may contain an operator, as "age <18" does.
        valid_matches = (
            match for match in matches if find_matching_columns(frame, option[: match.start()])
        )
        match = next(valid_matches, matches[0])
        column = find_column(frame, option[: match.start()].strip())
        conditions = where.setdefault(column, {})
        operand = option[match.end() :].strip()
        for operator, value in _parse_conditions(match[0], operand, frame[column]):
            if operator not in conditions:
                conditions[operator] = value
            elif isinstance(value, list):
                conditions[operator] += value
            else:
                raise ValueError(
                    f"--where limits {column!r} with {operator} twice. Pass one limit."
                )
    return where


def _parse_conditions(operator: str, operand: str, column: "pl.Series") -> list[tuple[str, Any]]:
    import polars as pl

    if operator not in ("=", "==", "!="):
        if not operand:
            raise ValueError(f"--where has no limit after {column.name}{operator}. Add one.")
        return [(operator, operand)]
    operator = "!=" if operator == "!=" else "=="
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    texts = (column.alias("") if is_text else pl.Series()).cast(pl.String).str.strip_chars()
    has_decimal_comma = (
        re.fullmatch(r"-?\d+,\d+", operand) and texts.str.contains(r"^\W*\d+,\d+\W*$").any()
    )
    range_match = _RANGE_PATTERN.fullmatch(operand)
    if (texts == operand).any() or has_decimal_comma:
        values = [operand]
    elif operator == "==" and range_match and any(range_match.groups()):
        limits = zip((">=", "<="), range_match.groups(), strict=True)
        return [(limit_operator, limit.strip()) for limit_operator, limit in limits if limit]
    else:
        values = [value.strip() for value in operand.split(",")]
    # 45 equals the price 45.00, but 2134 does not equal the code 02134.
    if texts.str.contains(r"^\W*\d+[.,]\d+\W*$").any():
        numbers = [
            float(value.replace(",", ".")) for value in values if _NUMBER_PATTERN.fullmatch(value)
        ]
        return [(operator, [*values, *numbers])]
    return [(operator, values)]
