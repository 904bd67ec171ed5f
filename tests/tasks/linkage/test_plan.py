"""Type inference, canonical values and column alignment, as the plan and `explain` report them."""

import datetime

import numpy as np
import polars as pl
import pytest

import costheta as ct
from tests.support.linkage_samples import (
    capture_plan,
    corrupt_rows,
    find_groups,
    find_pairs,
    make_names,
    make_people,
    parse_table,
    plant_duplicates,
)


@pytest.fixture
def people():
    return make_people(np.random.default_rng(0), 60)


def get_alignment(plan):
    return {" ".join(field.columns): " ".join(field.other_columns) for field in plan.fields}


@pytest.mark.parametrize(
    ("header", "cells", "expected_type"),
    [
        ("x", ["ida@example.org", "max@example.net"], "email"),
        ("x", ["2021-03-04", "1999-12-31"], "date"),
        ("x", ["04/03/2021", "31/12/1999"], "date"),
        ("x", ["4 March 2021", "Dec 31, 1999"], "date"),
        ("x", ["20210304", "19991231"], "date"),
        ("x", [datetime.date(2021, 3, 4), datetime.date(1999, 12, 31)], "date"),
        ("x", ["2021-03-04", "N/A", "unknown", "-", "1999-12-31"], "date"),
        ("x", ["(503) 555-0171", "+44 20 7946 0018"], "phone"),
        ("mobile", ["5035550171", "2125550940"], "phone"),
        ("x", ["5035550171", "2125550940"], "code"),
        ("x", [f"KX-{number}B" for number in range(200, 220)], "code"),
        ("x", ["KX-204B", "PL9817"], "category"),
        ("x", ["$1,204.50", "$18.00"], "amount"),
        ("x", ["1.204,50", "18,00"], "amount"),
        ("x", [1204.5, 18.25], "amount"),
        ("price", [1204, 18], "amount"),
        ("x", [1994, 2008], "number"),
        ("x", ["7 Quay Lane", "120 Mill Road"], "address"),
        ("street", ["Quay Lane", "Mill Road"], "address"),
        ("x", ["red", "green"], "category"),
        ("zip", ["97201", "10013"], "category"),
        ("description", ["Warm light", "Grinds spices"], "text"),
        ("x", ["warm light " * 20, "grinds spices " * 20], "text"),
        ("company", [f"{letter}orn Marine" for letter in "BCDHLMTW"], "name"),
    ],
)
def test_dedupe_infers_type_from_cells_and_header(header, cells, expected_type):
    table = make_names(np.random.default_rng(0), 40)
    table = table.with_columns(pl.Series(header, cells * (40 // len(cells))))
    types = {field.columns[0]: field.type for field in capture_plan(ct.dedupe, table).fields}
    assert types == {"name": "name", header: expected_type}


def test_dedupe_reports_reason_for_each_ignored_column(people):
    table = people.with_columns(
        customer_id=pl.col("phone").str.reverse(),
        line=pl.int_range(100, 160),
        country=pl.lit("Norway"),
        fax=pl.lit("n/a"),
        updated_at=pl.col("birth_date").reverse(),
    )
    plan = capture_plan(ct.dedupe, table, block="city", weights={"street": 0})
    assert plan.ignored == {
        "customer_id": "row id",
        "line": "row id",
        "country": "constant",
        "fax": "empty",
        "updated_at": "provenance",
        "city": "blocking",
        "street": "weight 0",
    }
    assert set(get_alignment(plan)) == {"name", "birth_date", "phone"}


def test_dedupe_weights_name_above_category(people):
    weights = {field.columns[0]: field.weight for field in capture_plan(ct.dedupe, people).fields}
    assert list(weights.values()) == sorted(weights.values(), reverse=True)
    assert max(weights.values()) == 1
    assert weights["name"] > weights["city"]


@pytest.mark.parametrize(
    ("header", "cell", "equivalent", "different"),
    [
        ("born", "2021-03-24", "24/03/2021", "2021-03-25"),
        ("born", "2021-03-24", "03/24/2021", "2012-03-24"),
        ("born", "2021-03-04", "4th March 2021", "3 April 2021"),
        ("born", "2021-03-04", "Mar 4, 2021", "Mar 5, 2021"),
        ("born", "20210304", "2021-03-04T00:00:00", "20210403"),
        ("price", "1,204.50", "1.204,50", "1.204,55"),
        ("price", "18.5", "18,50", "185,00"),
        ("price", "$1,204.50", "1204.5 USD", "-1204.5"),
        ("phone", "020 7946 0018", "+44 20 7946 0018", "+44 20 7946 0019"),
        ("phone", "020 7946 0018", "0044 (0)20 7946 0018", "0044 (0)21 7946 0018"),
        ("phone", "(503) 555-0171", "+1 503.555.0171 ext. 12", "(212) 555-0171"),
        ("email", "ida@example.org", "IDA@Example.org", "ada@example.org"),
        ("model", "KX-204B", "kx204b", "KX-204C"),
    ],
)
def test_match_scores_one_only_for_equivalent_format(header, cell, equivalent, different):
    left = pl.DataFrame({"name": "Tagus Marine", header: [cell]})
    right = pl.DataFrame({"name": "Tagus Marine", header: [equivalent, different]})
    matches = ct.match(left, right, k=2, min_score=0, explain=True)
    scores = dict(matches["right_row", f"score_{header}"].rows())
    assert scores[0] == 1
    assert scores[1] < 1


def test_match_aligns_columns_by_normalized_header_before_content():
    left = parse_table("Home City,Work City\nBergen,Porto\nGhent,Turin")
    right = parse_table("work_city,home_city\nBergen,Porto\nGhent,Turin")
    expected = {"Home City": "home_city", "Work City": "work_city"}
    assert get_alignment(capture_plan(ct.match, left, right)) == expected


def test_match_aligns_columns_by_content_if_headers_differ(people):
    headers = dict(zip(people.columns, "edcba", strict=True))
    left = corrupt_rows(np.random.default_rng(1), people.head(40))
    right = people.rename(headers).select(sorted(headers.values()))
    assert get_alignment(capture_plan(ct.match, left, right)) == headers
    assert find_pairs(left, right) == [(row, row) for row in range(40)]


def test_match_aligns_name_columns_that_share_no_content():
    left = parse_table("name,city\nTagus Marine,Porto\nLumen Optics,Ghent")
    right = parse_table("company,city\nBirch Foods,Porto\nWexford Glass,Ghent")
    assert get_alignment(capture_plan(ct.match, left, right)) == {"name": "company", "city": "city"}
    assert find_pairs(left, right) == []


def test_match_aligns_name_parts_with_full_name(people):
    parts = people["name"].str.split(" ")
    left = people.select("city", first_name=parts.list.first(), last_name=parts.list.last())
    plan = capture_plan(ct.match, left, people)
    assert get_alignment(plan) == {"first_name last_name": "name", "city": "city"}
    assert find_pairs(left, people) == [(row, row) for row in range(60)]


def test_match_reports_columns_without_counterpart(people):
    plan = capture_plan(ct.match, people["name", "birth_date"], people["name", "street"])
    assert (plan.ignored, plan.other_ignored) == ({"birth_date": "no counterpart"}, ["street"])


def test_dedupe_ignores_row_id_that_a_copied_row_repeats():
    rng = np.random.default_rng(0)
    table, entity_ids = plant_duplicates(rng, make_people(rng, 40), 10)
    table = table.with_row_index("id")
    assert find_groups(pl.concat([table, table[20]])) == [*entity_ids, 20]


def test_match_aligns_unique_key_with_code_of_another_name():
    codes = [f"KT-{number}" for number in range(1000, 9000, 400)]
    plan = capture_plan(
        ct.match,
        pl.DataFrame({"sku": codes, "size": 1}),
        pl.DataFrame({"part": codes, "stock": "yes"}),
    )
    assert [(field.columns, field.other_columns, field.type) for field in plan.fields] == [
        (["sku"], ["part"], "code")
    ]


def test_dedupe_compares_phone_numbers_in_any_script():
    phones = ["010-555-0142", "٠١٠-٥٥٥-٠١٤٢", "٠١٠-٥٥٥-٠١٧١"]  # noqa: RUF001
    assert find_groups(pl.DataFrame({"phone": phones})) == [0, 0, 2]


def test_dedupe_rejects_type_that_most_cells_do_not_have():
    with pytest.raises(ValueError, match=r"'name'.*'amount'.*types"):
        ct.dedupe(make_people(np.random.default_rng(0), 5), types={"name": "amount"})
