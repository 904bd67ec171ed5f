"""The options of evidence scoring in the commands `match` and `dedupe`."""

import textwrap

import polars as pl
import pytest

import costheta as ct
from tests.support.command_runner import (
    assert_command_error,
    create_command_runner,
    parse_result_table,
)
from tests.support.linkage_samples import CONTACTS

TABLE_COUNTS = {"dedupe": 1, "match": 2}


@pytest.fixture
def run_task(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command with `CONTACTS` as each of its tables."""
    path = tmp_path / "contacts.csv"
    CONTACTS.write_csv(path)
    run_command = create_command_runner(monkeypatch, capsys)

    def run_on_contacts(name, arguments):
        return run_command(name, *[str(path)] * TABLE_COUNTS[name], *arguments.split())

    return run_on_contacts


@pytest.mark.parametrize("name", TABLE_COUNTS)
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (
            "--types email=code --weights name=3,city=0",
            {"types": {"email": "code"}, "weights": {"name": 3, "city": 0}},
        ),
        ("--must-agree city,name", {"must_agree": ["city", "name"]}),
        ("--sufficient email", {"sufficient": "email"}),
        ("--block city --min-score 0.93", {"block": "city", "min_score": 0.93}),
        ("--scoring cosine", {"scoring": "cosine"}),
    ],
)
def test_command_prints_result_and_plan_of_function(name, arguments, options, run_task):
    task, tables = getattr(ct, name), [CONTACTS] * TABLE_COUNTS[name]
    result = run_task(name, arguments)
    plans = []
    expected = task(*tables, on_plan=plans.append, **options)
    actual = parse_result_table(result, infer_schema=True)
    assert actual.drop("score", "margin", strict=False).equals(
        expected.drop("score", "margin", strict=False)
    )
    assert actual["score"].to_list() == pytest.approx(expected["score"].to_list(), abs=1e-6)
    assert textwrap.indent(str(plans[0]), "  ") in result.stderr


@pytest.mark.parametrize("name", TABLE_COUNTS)
def test_command_with_explain_prints_score_of_each_column(name, run_task):
    table = parse_result_table(run_task(name, "--explain"), infer_schema=True)
    expected = getattr(ct, name)(*[CONTACTS] * TABLE_COUNTS[name], explain=True)
    columns = ["score_name", "score_email", "score_city"]
    assert table[columns].cast(pl.Float64).equals(expected[columns])


@pytest.mark.parametrize("name", TABLE_COUNTS)
@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("--types city=town", "--types.*'town'"),
        ("--types city", "--types.*city"),
        ("--weights city=heavy", "heavy"),
        ("--must-agree zone", "'zone'"),
        ("--sufficient email --scoring cosine", "--sufficient.*--scoring"),
    ],
)
def test_command_rejects_invalid_option(name, arguments, pattern, run_task):
    assert_command_error(run_task(name, arguments), pattern)
