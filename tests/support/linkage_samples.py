"""Seeded tables with planted duplicates, and summaries of `match` and `dedupe` results."""

import datetime
import io
import itertools
import textwrap
from collections import defaultdict

import numpy as np
import polars as pl

import costheta as ct

CITIES = ["Bergen", "Porto", "Ghent", "Turin", "Malmo", "Lyon", "Graz", "Cork"]
_SYLLABLES = ["".join(letters) for letters in itertools.product("bdfgklmnprstvz", "aeiou")]
_PRODUCT_KINDS = ["kettle", "monitor", "drill", "speaker", "blender", "router"]


def parse_table(csv_text):
    """Return the indented `csv_text` as a frame of strings."""
    return pl.read_csv(io.StringIO(textwrap.dedent(csv_text).strip()), infer_schema=False)


CONTACTS = parse_table("""
    name,email,city
    Nadia Ferreira,nadia.ferreira@example.org,Porto
    Nadia Ferreira,nadia.ferreira@example.org,
    Nadia Ferreira,nadia.ferreira@example.org,Ghent
    Oskar Lindqvist,oskar@example.net,Malmo
    Wei Zhang,oskar@example.net,Turin
    Amara Diallo,,Lyon
    Piet Janssen,,Graz
""")


def make_words(rng, word_count, syllable_count=3):
    syllables = rng.choice(_SYLLABLES, (word_count, syllable_count))
    return ["".join(word).title() for word in syllables]


def make_names(rng, row_count):
    words = make_words(rng, row_count), make_words(rng, row_count, 4)
    return pl.DataFrame({"name": list(map(" ".join, zip(*words, strict=True)))})


def make_people(rng, row_count):
    """Return distinct people. Only their cities repeat."""
    first_date = datetime.date(1945, 1, 1)
    days = rng.choice(20_000, row_count, replace=False).tolist()
    phones = rng.integers([200, 200, 1000], [999, 999, 9999], (row_count, 3))
    streets = [f"{rng.integers(1, 200)} {word} Road" for word in make_words(rng, row_count)]
    return make_names(rng, row_count).with_columns(
        birth_date=pl.Series([str(first_date + datetime.timedelta(day)) for day in days]),
        phone=pl.Series(["-".join(map(str, parts)) for parts in phones]),
        street=pl.Series(streets),
        city=rng.choice(CITIES, row_count),
    )


def make_products(rng, row_count):
    """Return distinct products, whose brands and kinds repeat."""
    brands = rng.choice(make_words(rng, 6), row_count)
    kinds = rng.choice(_PRODUCT_KINDS, row_count)
    model_numbers = rng.choice(np.arange(1000, 9999), row_count, replace=False)
    parts = zip(make_words(rng, row_count, 4), brands, kinds, model_numbers, strict=True)
    return pl.DataFrame(
        {
            "name": [f"{line} {brand} {kind} X{number}" for line, brand, kind, number in parts],
            "brand": brands,
            "price": rng.uniform(10, 900, row_count).round(2),
        }
    )


TABLE_FACTORIES = [make_people, make_products, make_names]


def corrupt_rows(rng, table):
    """Return `table` with a transposition in each name, and nulls in its last other column."""

    def transpose_letters(name):
        index = rng.integers(1, 5)
        return name[:index] + name[index + 1] + name[index] + name[index + 2 :]

    names = pl.Series("name", list(map(transpose_letters, table["name"])))
    missing_mask = pl.Series(rng.random(len(table)) < 0.3)
    return table.with_columns(table[:, -1].set(missing_mask, None)).with_columns(names)


def plant_duplicates(rng, table, duplicate_count):
    """Return `table` followed by corrupted copies of its first rows, and each row's entity id."""
    copies = corrupt_rows(rng, table.head(duplicate_count))
    return pl.concat([table, copies]), [*range(len(table)), *range(duplicate_count)]


def to_partition(labels, row_ids=None):
    """Return the sets of `row_ids`, by default the indices, that have equal `labels`."""
    groups = defaultdict(set)
    for row_id, label in zip(
        range(len(labels)) if row_ids is None else row_ids, labels, strict=True
    ):
        groups[label].add(int(row_id))
    return set(map(frozenset, groups.values()))


def find_groups(table, **options):
    return ct.dedupe(table, **options)["group"].to_list()


def find_pairs(left, right, **options):
    return ct.match(left, right, **options).select("left_row", "right_row").rows()


def capture_plan(task, *tables, **options):
    """Run `task`, which is `match` or `dedupe`, and return the one plan that it reports."""
    plans = []
    task(*tables, on_plan=plans.append, **options)
    (plan,) = plans
    return plan
