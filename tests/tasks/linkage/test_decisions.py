"""Which rows evidence scoring pairs by default, and which it keeps apart."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import costheta as ct
from tests.support.linkage_samples import (
    find_groups,
    find_pairs,
    make_names,
    make_people,
    make_words,
    parse_table,
    plant_duplicates,
)

DISTINCT_TABLES = {
    "namesakes": """
        name,birth_date,phone,passport
        Peter Novak,1961-03-14,503-555-0171,73920418
        Peter Novak,1988-11-02,212-555-0940,15586073
    """,
    "payments to one payee": """
        payee,date,amount
        Orchard Dairy,2023-02-11,75.20
        Orchard Dairy,2023-09-27,4310.00
    """,
    "recurring payments": """
        payee,date,amount
        Riverside Gym,2023-01-03,39.90
        Riverside Gym,2023-02-03,39.90
        Riverside Gym,2023-03-03,39.90
    """,
    "household": """
        first_name,last_name,street,city,phone
        Ingrid,Halvorsen,7 Quay Lane,Bergen,503-555-0171
        Tobias,Halvorsen,7 Quay Lane,Bergen,503-555-0171
    """,
    "father and son": """
        name,birth_date,street,city
        Tobias Halvorsen,1958-04-19,7 Quay Lane,Bergen
        Tobias Halvorsen,1991-10-06,7 Quay Lane,Bergen
    """,
    "twins": """
        first_name,last_name,birth_date,street,city
        Ingrid,Halvorsen,1991-10-06,7 Quay Lane,Bergen
        Astrid,Halvorsen,1991-10-06,7 Quay Lane,Bergen
    """,
    "colleagues": """
        email
        ida@transcontinental-freight.example
        max@transcontinental-freight.example
        leo@transcontinental-freight.example
    """,
    "Roman numerals": """
        name
        Meridian Infrastructure Partners III
        Meridian Infrastructure Partners IV
    """,
    "product sizes": """
        title,brand
        Voyager ultralight waterproof hiking backpack with rain cover 35 litres,Voyager
        Voyager ultralight waterproof hiking backpack with rain cover 45 litres,Voyager
    """,
    "product colors": """
        title,brand,price
        Voyager hiking backpack green,Voyager,89.00
        Voyager hiking backpack orange,Voyager,89.00
    """,
    "missing name": """
        name,city
        ,Porto
        Tagus Marine,Porto
        Vinha Velha,Porto
        Lumen Optics,Porto
    """,
}

DUPLICATE_TABLES = {
    "change of city": """
        name,email,city
        Nadia Ferreira,nadia.ferreira@example.org,Porto
        Nadia Ferreira,nadia.ferreira@example.org,Ghent
        Oskar Lindqvist,oskar@example.net,Malmo
    """,
    "different row keys": """
        sku,title
        K-204,Cast iron casserole dish
        P-981,Cast iron casserole dish
        B-377,Bamboo cutting board
    """,
    "different descriptions": """
        name,description
        Aurora Reading Lamp,Warm light for long evenings
        Aurora Reading Lamp,Ships in recycled cardboard
        Basalt Mortar,Grinds spices by hand
    """,
    "swapped name parts": """
        first_name,last_name,street
        Nadia,Ferreira,31 Harbour Walk
        Ferreira,Nadia,31 Harbour Walk
        Oskar,Lindqvist,8 Mill Road
    """,
    "placeholder": """
        name,phone,city
        Nadia Ferreira,503-555-0171,Porto
        Nadia Ferreira,N/A,Porto
        Oskar Lindqvist,212-555-0940,Malmo
    """,
}


@pytest.mark.parametrize("case", DISTINCT_TABLES)
def test_dedupe_keeps_related_rows_apart(case):
    table = parse_table(DISTINCT_TABLES[case])
    assert find_groups(table) == list(range(len(table)))


@pytest.mark.parametrize("case", DUPLICATE_TABLES)
def test_dedupe_groups_duplicates_despite_differing_cells(case):
    assert find_groups(parse_table(DUPLICATE_TABLES[case])) == [0, 0, 2]


def test_match_and_against_pair_no_row_with_nameless_row():
    table = parse_table(DISTINCT_TABLES["missing name"])
    assert find_pairs(table[1:], table[:1]) == []
    assert ct.dedupe(table[1:], against=table[:1])["keep"].to_list() == [True] * 3


def test_dedupe_keeps_people_apart_who_share_every_category():
    rng = np.random.default_rng(0)
    table = make_names(rng, 200).with_columns(
        country=rng.choice(["Norway", "Portugal"], 200),
        status=rng.choice(["active", "lapsed"], 200),
        plan=rng.choice(["basic", "premium"], 200),
    )
    assert find_groups(table) == list(range(200))


@pytest.mark.parametrize("relation", ["spouse", "twin", "child"])
def test_dedupe_separates_relatives_but_groups_duplicates_in_one_table(relation):
    rng = np.random.default_rng(1)
    people = make_people(rng, 120)
    relatives = people.tail(30)
    if relation != "child":
        surnames = relatives["name"].str.split(" ").list.last()
        relatives = relatives.with_columns(name=pl.Series(make_words(rng, 30)) + " " + surnames)
    if relation != "twin":
        relatives = relatives.with_columns(make_people(rng, 30)["birth_date"])
    table, entity_ids = plant_duplicates(rng, pl.concat([people, relatives]), 30)
    assert find_groups(table) == entity_ids


def test_dedupe_treats_placeholders_as_missing_cells():
    placeholders = pl.Series(["N/A", "NULL", r"\N", "unknown", "-", "#N/A", " none ", "n.a."] * 10)
    rng = np.random.default_rng(2)
    table, _ = plant_duplicates(rng, make_people(rng, 60), 20)
    table = table.with_columns(
        table[name].set(pl.Series(rng.random(80) < 0.5), None) for name in ("phone", "street")
    )
    result = ct.dedupe(table.with_columns(pl.col("phone", "street").fill_null(placeholders)))
    assert result["group", "score"].equals(ct.dedupe(table)["group", "score"])


def test_dedupe_keeps_rows_apart_whose_only_text_is_in_pandas_index():
    table = pd.DataFrame({"count": [4, 4, 9]}, index=["Tagus Marine", "Lumen Optics", "Vinha"])
    assert find_groups(table) == [0, 1, 2]


@pytest.mark.parametrize(
    "texts",
    [
        ["Unit 6B, Foundry Court", "Unit 6D, Foundry Court"],
        ["Unit 3, 27 Foundry Road", "Unit 27, 3 Foundry Road"],
        ["Ledger adjustment -250", "Ledger adjustment 250"],
    ],
)
@pytest.mark.parametrize("min_score", [None, 0.5])
def test_dedupe_with_same_numbers_distinguishes_suffix_order_and_sign(texts, min_score):
    assert find_groups([*texts, texts[0]], same_numbers=True, min_score=min_score) == [0, 1, 0]


@pytest.mark.parametrize(
    ("query", "distractor", "expected"),
    [
        ("41 SE 20 Avenue", "41 SE 200 Avenue", "41 SE 20th Ave"),
        ("900 Third Street", "900 Ninth Street", "900 3rd St"),
        ("Guenther Schroeder", "Guenther Schneider", "Günther Schröder"),
        ("Fern Limited Liability Company", "Moss Limited Liability Company", "Fern LLC"),
        ("(503) 555-0171", "(503) 555-0117", "503.555.0171"),
    ],
)
def test_match_prefers_equivalent_spelling_to_similar_spelling(query, distractor, expected):
    assert find_pairs([query], [distractor, expected]) == [(0, 1)]


def test_match_prefers_nearer_amount_to_similar_digits():
    left = parse_table("payee,amount\nOrchard Dairy,200.00")
    right = parse_table("payee,amount\nOrchard Dairy,2000.00\nOrchard Dairy,199.99")
    assert find_pairs(left, right) == [(0, 1)]


def make_anisotropic_vectors(topic_ids, seed):
    """Return vectors whose cosine is about 0.99 within a topic, and about 0.93 between topics."""
    noise = 0.012 * np.random.default_rng(seed).standard_normal((len(topic_ids), 64))
    return 1 / 8 + 0.25 * np.eye(64)[topic_ids] + noise


def test_match_and_dedupe_pair_only_related_vectors_if_all_cosines_are_high():
    left = make_anisotropic_vectors(np.arange(20, 60), seed=0)
    right = make_anisotropic_vectors(np.arange(30), seed=1)
    assert ct.matrix(left, right).min() > 0.9
    assert find_pairs(left, right) == [(row, row + 20) for row in range(10)]
    copies = make_anisotropic_vectors(np.arange(30), seed=1)[:10] + 0.002 * left[:10]
    assert find_groups(np.vstack([right, copies])) == [*range(30), *range(10)]


def test_match_pairs_only_related_texts_if_all_cosines_of_model_are_high():
    words = make_words(np.random.default_rng(0), 70, 4)
    vectors = make_anisotropic_vectors([*range(20, 60), *range(30)], seed=0)
    assert ct.matrix(vectors).min() > 0.7

    def embed_texts(texts):
        return vectors[list(map(words.index, texts))]

    pairs = find_pairs(words[:40], words[40:], model=embed_texts)
    assert pairs == [(row, row + 20) for row in range(10)]


@pytest.mark.parametrize("row_count", [0, 1])
def test_match_and_dedupe_accept_tables_of_at_most_one_row(row_count):
    people = make_people(np.random.default_rng(0), 5)
    table = people.head(row_count)
    expected_pairs = [(0, 0)] * row_count
    assert ct.dedupe(table, explain=True)["keep"].to_list() == [True] * row_count
    assert ct.dedupe(table, against=people)["existing_row"].to_list() == [0] * row_count
    assert ct.dedupe(people, against=table)["keep"].sum() == 5 - row_count
    assert find_pairs(table, people, explain=True) == expected_pairs
    assert find_pairs(people, table, one_to_one=True) == expected_pairs
    assert find_pairs(table, table) == expected_pairs


@pytest.mark.parametrize("cell", [None, "", "N/A"])
def test_match_and_dedupe_pair_nothing_if_every_cell_is_missing(cell):
    table = pl.DataFrame({"name": [cell] * 3, "city": [cell] * 3}, {"name": str, "city": str})
    assert ct.dedupe(table)["group", "score"].rows() == [(row, None) for row in range(3)]
    assert find_pairs(table, table) == []
    assert find_pairs(table, make_people(np.random.default_rng(0), 5)) == []


def test_match_pairs_wide_rows_whichever_cells_are_missing():
    rng = np.random.default_rng(0)
    table = pl.DataFrame({f"column_{index}": make_names(rng, 100)["name"] for index in range(16)})
    left, right = (
        table.with_columns(column.set(pl.Series(rng.random(100) < 0.3), None) for column in table)
        for _ in range(2)
    )
    assert find_pairs(left, right) == [(row, row) for row in range(100)]


def make_catalogue(rng):
    """Return six variants of each of 30 products, with a row id."""
    variants = pl.DataFrame({"colour": ["Red", "Navy"] * 3, "size": ["S", "M", "XL"] * 2})
    titles = [f"{word} Organic Cotton Shirt" for word in make_words(rng, 30)]
    products = pl.DataFrame({"title": titles, "price": rng.uniform(10, 90, 30).round(2)})
    return products.join(variants, how="cross").with_row_index("id")


def make_catalogue_with_sizes_in_titles(rng):
    title = pl.concat_str("title", "colour", "size", separator=" ")
    return make_catalogue(rng).select("price", title=title)


def make_subscription_payments(rng):
    customers = make_names(rng, 10).with_columns(
        email=pl.col("name").str.replace(" ", ".") + "@example.org",
        amount=rng.uniform(10, 90, 10).round(2),
    )
    dates = pl.DataFrame({"date": [f"2025-{month:02}-01" for month in range(1, 7)]})
    return customers.join(dates, how="cross")


def make_visits(rng):
    return make_subscription_payments(rng).drop("amount")


def make_branches(rng):
    companies = make_people(rng, 10).select("phone", name=pl.col("name") + " Coffee Ltd")
    return pl.concat([companies] * 3).hstack(make_people(rng, 30).select("street", "city"))


def make_households_without_headers(rng):
    households = make_people(rng, 100).select(
        "phone", "street", surname=pl.Series(make_words(rng, 100))
    )
    first_names = [
        rng.choice(make_words(np.random.default_rng(1), 30), 2, False) for _ in range(100)
    ]
    table = pl.concat([households] * 2).with_columns(first_name=np.transpose(first_names).ravel())
    return table.rename(dict(zip(table.columns, "abcd", strict=True)))


@pytest.mark.parametrize(
    "make_table",
    [
        make_catalogue,
        make_catalogue_with_sizes_in_titles,
        make_subscription_payments,
        make_visits,
        make_branches,
        make_households_without_headers,
    ],
)
def test_dedupe_groups_only_copies_among_rows_that_differ_systematically(make_table):
    table = make_table(np.random.default_rng(0))
    assert find_groups(pl.concat([table, table[:3]])) == [*range(len(table)), 0, 1, 2]


@pytest.mark.parametrize(
    "names",
    [
        ["100 N Main St", "100 S Main St"],
        ["Men's Trail Running Shoe", "Women's Trail Running Shoe"],
        ["Phone 15 Pro", "Phone 15 Pro Max"],
        ["C++ Handbook", "C# Handbook"],
        ["Daniel Sorensen", "Danielle Sorensen"],
    ],
)
def test_dedupe_separates_lone_names_that_differ_in_one_word(names):
    assert find_groups(names) == [0, 1]


def test_dedupe_compares_single_column_of_integers():
    assert find_groups(pl.DataFrame({"phone": [4155550142, 4155550171, 4155550142]})) == [0, 1, 0]


def test_match_rejects_sequels_if_equal_titles_always_have_equal_years():
    rng = np.random.default_rng(0)
    titles = [" ".join(make_words(rng, 7)) for _ in range(120)]
    right = pl.DataFrame({"title": titles, "year": rng.integers(1990, 2020, 120)})
    sequels = right[100:].with_columns(pl.col("title") + " Revisited", pl.col("year") + 2)
    assert find_pairs(pl.concat([right[:100], sequels]), right) == [(i, i) for i in range(100)]


def test_match_leaves_similar_rows_unmatched_if_the_other_half_has_exact_copies():
    rng = np.random.default_rng(0)
    payees = [" ".join(words) for words in rng.choice(make_words(rng, 12), (450, 2))]
    ledger = pl.DataFrame({"description": payees, "amount": rng.uniform(3, 900, 450).round(2)})
    pairs = find_pairs(ledger[:300], ledger[150:])
    assert {(row, row - 150) for row in range(150, 300)} <= set(pairs)
    assert len(pairs) <= 153


def test_dedupe_compares_creation_time_of_payments():
    payments = make_subscription_payments(np.random.default_rng(0)).rename({"date": "created_at"})
    assert find_groups(payments) == list(range(60))


@pytest.mark.parametrize(
    ("other_row", "expected_group"),
    [
        pytest.param(("Mary Okonta", "m.okonta@example.net"), 0, id="another address"),
        pytest.param(("Mark Okonta", "mark.okonta@example.org"), 1, id="similar name and address"),
    ],
)
def test_dedupe_decides_by_name_if_email_addresses_in_one_household_differ(
    other_row, expected_group
):
    people = make_people(np.random.default_rng(0), 30).drop("birth_date")
    people = people.with_columns(email=pl.col("name").str.replace(" ", ".") + "@example.org")
    household_cells = people.row(0)[1:-1]
    rows = [
        (name, *household_cells, email)
        for name, email in [("Mary Okonta", "mary.okonta@example.org"), other_row]
    ]
    table = pl.concat([pl.DataFrame(rows, people.schema, orient="row"), people[1:]])
    assert find_groups(table)[1] == expected_group


def test_match_pairs_lone_amount_with_nearly_equal_one():
    assert find_pairs(
        pl.DataFrame({"amount": [100.0, 7]}), pl.DataFrame({"amount": [1000.0, 99.99]})
    ) == [(0, 1)]


def test_dedupe_compares_long_texts_beyond_a_shared_header():
    rng = np.random.default_rng(0)
    header, *bodies = (" ".join(make_words(rng, count)) for count in (60, 200, 200))
    texts = [f"{header} {body}" for body in (*bodies, bodies[0][20:])]
    assert find_groups(texts) == [0, 1, 0]
