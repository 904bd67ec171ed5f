"""Labelled tables for record linkage: public datasets, variants of them and seeded generators.

Every cell is a string or null, as in a CSV file that is read without type inference.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import ArrayLike


class LinkageSet(NamedTuple):
    name: str
    left: pl.DataFrame
    right: pl.DataFrame
    true_pairs: np.ndarray  # shape (pair_count, 2): a left row index and a right row index


class DuplicateSet(NamedTuple):
    name: str
    table: pl.DataFrame
    true_groups: np.ndarray  # an integer for each row, equal for the rows of one entity


class PairwiseMetrics(NamedTuple):
    f1: float
    precision: float
    recall: float


def _compute_metrics(correct_count: int, predicted_count: int, true_count: int) -> PairwiseMetrics:
    """A ratio whose denominator is 0 is 1, because no error of its kind occurred."""
    total_count = predicted_count + true_count
    return PairwiseMetrics(
        f1=2 * correct_count / total_count if total_count else 1.0,
        precision=correct_count / predicted_count if predicted_count else 1.0,
        recall=correct_count / true_count if true_count else 1.0,
    )


def compute_linkage_metrics(true_pairs: ArrayLike, pairs: ArrayLike) -> PairwiseMetrics:
    """Compare two arrays of (left row index, right row index) pairs."""
    expected = set(map(tuple, np.asarray(true_pairs).tolist()))
    predicted = set(map(tuple, np.asarray(pairs).tolist()))
    return _compute_metrics(len(expected & predicted), len(predicted), len(expected))


def _count_equal_pairs(*label_columns: ArrayLike) -> int:
    labels = pl.DataFrame([np.asarray(column) for column in label_columns], orient="col")
    group_sizes = labels.group_by(pl.all()).len()["len"].cast(pl.Int64)
    return (group_sizes * (group_sizes - 1) // 2).sum()


def compute_duplicate_metrics(true_groups: ArrayLike, groups: ArrayLike) -> PairwiseMetrics:
    """Compare two partitions by the pairs of rows that share a group."""
    return _compute_metrics(
        _count_equal_pairs(true_groups, groups),
        _count_equal_pairs(groups),
        _count_equal_pairs(true_groups),
    )


def count_false_merges(true_groups: ArrayLike, groups: ArrayLike) -> int:
    """Return the sum, over `groups`, of the number of distinct entities in the group minus 1."""
    labels = pl.DataFrame({"entity": np.asarray(true_groups), "group": np.asarray(groups)})
    return labels.n_unique() - labels["group"].n_unique()


# Public datasets


def _read_strings(path: Path, encoding: str = "utf8") -> pl.DataFrame:
    return pl.read_csv(path, infer_schema=False, encoding=encoding).select(
        pl.all().replace("", None)
    )


def _read_linkage_set(name: str, directory: Path) -> LinkageSet:
    left, right = (_read_strings(directory / f"{side}.csv") for side in ("left", "right"))
    return LinkageSet(name, left, right, pl.read_csv(directory / "truth.csv").to_numpy())


def _read_duplicate_set(name: str, directory: Path) -> DuplicateSet:
    true_groups = pl.read_csv(directory / "truth.csv")["group"].to_numpy()
    return DuplicateSet(name, _read_strings(directory / "table.csv"), true_groups)


def read_abt_buy(data_directory: Path) -> LinkageSet:
    directory = Path(data_directory, "abt-buy")
    abt, buy = (_read_strings(directory / name, "cp1252") for name in ("Abt.csv", "Buy.csv"))
    true_pairs = _read_strings(directory / "abt_buy_perfectMapping.csv").select(
        pl.col("idAbt").replace_strict(abt["id"], np.arange(len(abt))),
        pl.col("idBuy").replace_strict(buy["id"], np.arange(len(buy))),
    )
    return LinkageSet("Abt-Buy", abt.drop("id"), buy.drop("id"), true_pairs.to_numpy())


def read_walmart_amazon(data_directory: Path) -> LinkageSet:
    return _read_linkage_set("Walmart-Amazon", Path(data_directory, "records", "walmart-amazon"))


def read_imdb_tmdb(data_directory: Path) -> LinkageSet:
    return _read_linkage_set("IMDb-TMDB", Path(data_directory, "records", "imdb-tmdb"))


def read_autofj_sets(data_directory: Path) -> list[LinkageSet]:
    paths = sorted(Path(data_directory, "records", "autofj").iterdir())
    return [_read_linkage_set(f"AutoFJ {path.name}", path) for path in paths if path.is_dir()]


def read_febrl(data_directory: Path) -> DuplicateSet:
    return _read_duplicate_set("Febrl 3", Path(data_directory, "records", "febrl3"))


def read_fake_1000(data_directory: Path) -> DuplicateSet:
    return _read_duplicate_set("fake-1000", Path(data_directory, "records", "fake-1000"))


def read_cora(data_directory: Path) -> DuplicateSet:
    return _read_duplicate_set("Cora", Path(data_directory, "records", "cora"))


def read_chicago(data_directory: Path) -> DuplicateSet:
    path = Path(data_directory, "chicago-sites", "csv_example_input_with_true_ids.csv")
    sites = _read_strings(path)
    true_groups = sites["True Id"].cast(pl.Int64).to_numpy()
    return DuplicateSet("Chicago", sites.drop("True Id", "Id"), true_groups)


def read_benchmarks(data_directory: Path) -> dict[str, list[LinkageSet | DuplicateSet]]:
    """Return the sets of each of the eight benchmarks. Only AutoFJ has more than one."""
    readers = [read_abt_buy, read_walmart_amazon, read_imdb_tmdb]
    readers += [read_febrl, read_fake_1000, read_cora, read_chicago]
    datasets = [read_dataset(data_directory) for read_dataset in readers]
    benchmarks = {dataset.name: [dataset] for dataset in datasets}
    return benchmarks | {"AutoFJ": read_autofj_sets(data_directory)}


# Variants with few true matches, or with near matches that are false


def _filter_linkage_set(
    dataset: LinkageSet, left_mask: np.ndarray, right_mask: np.ndarray
) -> LinkageSet:
    left_indices, right_indices = dataset.true_pairs.T
    true_pairs = np.column_stack(
        [np.cumsum(left_mask)[left_indices] - 1, np.cumsum(right_mask)[right_indices] - 1]
    )
    return dataset._replace(
        left=dataset.left.filter(left_mask),
        right=dataset.right.filter(right_mask),
        true_pairs=true_pairs[left_mask[left_indices] & right_mask[right_indices]],
    )


def remove_half_of_true_matches(dataset: LinkageSet) -> LinkageSet:
    """Remove every true match of the left rows with an even index: 541 rows in Abt-Buy.

    Other left rows that then have no true match are dropped, so that only those rows lack one.
    """
    left_indices, right_indices = dataset.true_pairs.T
    left_mask = np.arange(len(dataset.left)) % 2 == 0
    right_mask = np.ones(len(dataset.right), dtype=bool)
    right_mask[right_indices[left_mask[left_indices]]] = False
    left_mask[left_indices[right_mask[right_indices]]] = True
    variant = _filter_linkage_set(dataset, left_mask, right_mask)
    return variant._replace(name=f"{dataset.name}, half without a true match")


def add_febrl_relatives(
    febrl: DuplicateSet, relative_count: int = 100, seed: int = 0
) -> DuplicateSet:
    """Append people who each have the surname and address of a different existing person."""
    rng = np.random.default_rng(seed)
    _, first_indices = np.unique(febrl.true_groups, return_index=True)
    people = febrl.table[first_indices].drop_nulls(["given_name", "surname", "address_1"])
    relatives = people[rng.choice(len(people), relative_count, replace=False)]
    for name in ("given_name", "date_of_birth"):
        values = people[name].drop_nulls()
        replacements = [rng.choice(values.filter(values.ne_missing(x))) for x in relatives[name]]
        relatives = relatives.with_columns(pl.Series(name, replacements, pl.String))
    relatives = relatives.with_columns(soc_sec_id=_generate_digits(rng, relative_count, 7))
    relative_groups = febrl.true_groups.max() + 1 + np.arange(relative_count)
    return DuplicateSet(
        f"{febrl.name} with {relative_count} relatives",
        pl.concat([febrl.table, relatives]),
        np.concatenate([febrl.true_groups, relative_groups]),
    )


def thin_groups(dataset: DuplicateSet, group_fraction: float = 0.9, seed: int = 0) -> DuplicateSet:
    """Keep only the first row of a random `group_fraction` of the groups."""
    rng = np.random.default_rng(seed)
    groups, first_indices = np.unique(dataset.true_groups, return_index=True)
    thinned_groups = rng.choice(groups, round(group_fraction * len(groups)), replace=False)
    row_mask = ~np.isin(dataset.true_groups, thinned_groups)
    row_mask[first_indices] = True
    return DuplicateSet(
        f"{dataset.name}, {group_fraction:.0%} of groups thinned",
        dataset.table.filter(row_mask),
        dataset.true_groups[row_mask],
    )


# Random values

_ONSETS = [*"bcdfghjklmnprstvwz", "br", "ch", "cl", "dr", "gr", "sh", "st", "th", "tr", ""]
_VOWELS = [*"aaaeeeiioou", "ai", "ea", "ie", "ou", "y"]
_CODAS = [*"dklmnnrrst", "ck", "ll", "nd", "ng", "rt", *[""] * 20]
_SYLLABLES = ["".join(parts) for parts in itertools.product(_ONSETS, _VOWELS, _CODAS)]


def _sample_values(
    rng: Generator, values: list[str] | pl.Series, count: int, weights: ArrayLike | None = None
) -> pl.Series:
    probabilities = None if weights is None else np.divide(weights, np.sum(weights))
    return pl.Series(values).gather(rng.choice(len(values), count, p=probabilities))


def _compute_zipf_weights(value_count: int, exponent: float = 1, offset: float = 10) -> np.ndarray:
    """Return the Zipf-Mandelbrot weights `(rank + offset) ** -exponent`."""
    return (np.arange(1.0, value_count + 1) + offset) ** -exponent


def _sample_zipf(rng: Generator, values: pl.Series, count: int, **parameters: float) -> pl.Series:
    return _sample_values(rng, values, count, _compute_zipf_weights(len(values), **parameters))


def _generate_mask(rng: Generator, count: int, probability: float) -> pl.Series:
    return pl.Series(rng.random(count) < probability)


def _generate_words(rng: Generator, count: int) -> pl.Series:
    """Return `count` distinct capitalized words of two or three syllables."""
    sample_count = 2 * count
    first, second, third = (_sample_values(rng, _SYLLABLES, sample_count) for _ in range(3))
    words = first + second + third.set(_generate_mask(rng, sample_count, 0.8), "")
    return words.unique(maintain_order=True).head(count).str.to_titlecase()


def _generate_digits(rng: Generator, count: int, digit_count: int) -> pl.Series:
    return pl.Series(rng.integers(10 ** (digit_count - 1), 10**digit_count, count)).cast(pl.String)


def _generate_dates(rng: Generator, count: int, first_year: int, year_count: int) -> np.ndarray:
    return np.datetime64(f"{first_year}-01-01") + rng.integers(365 * year_count, size=count)


def _format_dates(dates: np.ndarray) -> pl.Series:
    return pl.Series(dates).cast(pl.String)


def _replace_randomly(
    rng: Generator, values: pl.Series, replacements: pl.Series, probability: float
) -> pl.Series:
    mask = _generate_mask(rng, len(values), probability)
    return replacements.zip_with(mask, values).alias(values.name)


def _remove_randomly(rng: Generator, values: pl.Series, probability: float) -> pl.Series:
    return values.set(_generate_mask(rng, len(values), probability), None)


def _add_typos(rng: Generator, values: pl.Series, probability: float) -> pl.Series:
    """Delete, insert, substitute or transpose one character, in each value with `probability`."""
    count = len(values)
    lengths = values.str.len_chars().fill_null(1).to_numpy()
    operands = pl.DataFrame(
        {
            "text": values,
            "offset": (rng.random(count) * (lengths - 1)).astype(np.int64),
            "letter": _sample_values(rng, list("abcdefghiklmnoprstuvwy"), count),
            "digit": _sample_values(rng, list("0123456789"), count),
            "edit_index": rng.integers(4, size=count),
        }
    )
    text, offset = pl.col("text"), pl.col("offset")
    current, following = text.str.slice(offset, 1), text.str.slice(offset + 1, 1)
    typed = pl.when(current.str.contains(r"\d")).then("digit").otherwise("letter")
    edits = [following, current + typed + following, typed + following, following + current]
    edit = pl.coalesce(pl.when(edit_index=index).then(edit) for index, edit in enumerate(edits))
    edited = operands.select(text.str.head(offset) + edit + text.str.slice(offset + 2))
    return _replace_randomly(rng, values, edited.to_series(), probability)


# People

_PERSON_COLUMNS = ["first_name", "surname", "dob", "street", "city", "postcode", "email", "phone"]
_STREET_TYPES = ["Street", "Road", "Avenue", "Lane", "Drive", "Court"]
_PHONE_FORMATS = ["$1-$2-$3", "($1) $2-$3", "$1.$2.$3", "$1$2$3", "+1 $1 $2 $3"]
_CITY_COUNT = 2_000
_POSTCODES_PER_CITY = 40


def _generate_phones(rng: Generator, count: int) -> pl.Series:
    return _format_phones(rng, _generate_digits(rng, count, 10), _PHONE_FORMATS[:1])


def _format_phones(rng: Generator, phones: pl.Series, formats: list[str]) -> pl.Series:
    digits = phones.str.replace_all("-", "", literal=True)
    format_indices = rng.integers(len(formats), size=len(phones))
    for index, phone_format in enumerate(formats):
        formatted = digits.str.replace(r"^(\d{3})(\d{3})(\d+)$", phone_format)
        phones = formatted.zip_with(pl.Series(format_indices == index), phones)
    return phones


def _generate_household_columns(rng: Generator, count: int) -> pl.DataFrame:
    """The most frequent surname has a frequency of 1%, and each postcode belongs to one city."""
    city_weights = _compute_zipf_weights(_CITY_COUNT, offset=2)
    city_indices = rng.choice(_CITY_COUNT, count, p=city_weights / city_weights.sum())
    postcodes = _POSTCODES_PER_CITY * city_indices + rng.integers(_POSTCODES_PER_CITY, size=count)
    house_numbers = pl.Series(rng.geometric(0.01, count)).cast(pl.String)
    street_names = _sample_zipf(rng, _generate_words(rng, 20_000), count)
    street_types = _sample_values(rng, _STREET_TYPES, count)
    return pl.DataFrame(
        {
            "surname": _sample_zipf(rng, _generate_words(rng, 100_000), count),
            "street": house_numbers + " " + street_names + " " + street_types,
            "city": _generate_words(rng, _CITY_COUNT).gather(city_indices),
            "postcode": pl.Series(10_000 + postcodes).cast(pl.String),
            "phone": _generate_phones(rng, count),
        }
    )


def _generate_first_names(rng: Generator, count: int) -> pl.Series:
    """The most frequent name has a frequency of about 2%."""
    return _sample_zipf(rng, _generate_words(rng, 5_000), count, exponent=1.2, offset=12)


def _generate_emails(rng: Generator, people: pl.DataFrame, domains: pl.Series) -> pl.Series:
    count = len(people)
    first_names = people["first_name"]
    prefixes = _replace_randomly(rng, first_names + ".", first_names.str.head(1), 0.3)
    suffixes = _generate_digits(rng, count, 3).set(_generate_mask(rng, count, 0.4), "")
    hosts = _sample_zipf(rng, domains, count, exponent=1.5, offset=0)
    return (prefixes + people["surname"] + suffixes + "@" + hosts + ".example").str.to_lowercase()


def _add_personal_columns(rng: Generator, people: pl.DataFrame) -> pl.DataFrame:
    return people.with_columns(
        dob=_format_dates(_generate_dates(rng, len(people), 1940, 68)),
        email=_generate_emails(rng, people, _generate_words(rng, 500)),
    ).select(_PERSON_COLUMNS)


def _generate_distinct_people(rng: Generator, count: int) -> pl.DataFrame:
    people = _generate_household_columns(rng, count)
    people = people.with_columns(first_name=_generate_first_names(rng, count))
    return _add_personal_columns(rng, people)


def _corrupt_people(rng: Generator, people: pl.DataFrame) -> pl.DataFrame:
    count = len(people)
    domains = people["email"].str.extract(r"@(\w+)").unique(maintain_order=True)
    other_rows = people[rng.permutation(count)]
    has_moved, is_swapped = _generate_mask(rng, count, 0.1), _generate_mask(rng, count, 0.05)
    people = people.with_columns(
        *(
            other_rows[name].zip_with(has_moved, people[name])
            for name in ("street", "city", "postcode")
        ),
        _replace_randomly(rng, people["email"], _generate_emails(rng, people, domains), 0.15),
        _replace_randomly(rng, people["phone"], _generate_phones(rng, count), 0.1),
        first_name=people["surname"].zip_with(is_swapped, people["first_name"]),
        surname=people["first_name"].zip_with(is_swapped, people["surname"]),
    )
    text_columns = ("first_name", "surname", "street", "city", "email")
    misread_dates = people["dob"].str.head(-1) + _sample_values(rng, list("12345678"), count)
    people = people.with_columns(
        *(_add_typos(rng, people[name], 0.15) for name in text_columns),
        _add_typos(rng, people["postcode"], 0.05),
        _replace_randomly(rng, people["dob"], misread_dates.str.replace(r"3[2-8]$", "29"), 0.08),
        _format_phones(rng, people["phone"], _PHONE_FORMATS),
    )
    return pl.DataFrame([_remove_randomly(rng, column, 0.08) for column in people])


def _count_entities(row_count: int, duplicate_fraction: float) -> int:
    if not 0 <= duplicate_fraction < 1:
        raise ValueError(f"duplicate_fraction must be in [0, 1), got {duplicate_fraction}.")
    return row_count - int(row_count * duplicate_fraction)


def _add_duplicates(
    rng: Generator, name: str, people: pl.DataFrame, row_count: int
) -> DuplicateSet:
    """Extend `people` to `row_count` rows with corrupted copies, and shuffle the rows."""
    true_groups = np.arange(len(people))
    if row_count > len(people):
        source_indices = rng.integers(len(people), size=row_count - len(people))
        people = pl.concat([people, _corrupt_people(rng, people[source_indices])])
        true_groups = np.concatenate([true_groups, source_indices])
    permutation = rng.permutation(row_count)
    return DuplicateSet(name, people[permutation], true_groups[permutation])


def generate_people(row_count: int, seed: int = 0, duplicate_fraction: float = 0.2) -> DuplicateSet:
    """Return person records, of which `duplicate_fraction` are corrupted copies of others."""
    rng = np.random.default_rng(seed)
    people = _generate_distinct_people(rng, _count_entities(row_count, duplicate_fraction))
    people = people.with_columns(
        _remove_randomly(rng, people[name], 0.05) for name in ("dob", "email", "phone")
    )
    return _add_duplicates(rng, "People", people, row_count)


def generate_households(
    row_count: int,
    seed: int = 0,
    *,
    has_birth_date: bool = True,
    has_id: bool = False,
    has_email: bool = False,
    duplicate_fraction: float = 0.0,
) -> DuplicateSet:
    """Return households of 1 to 5 people with one surname and address. Half share a phone.

    First names differ within a household. The column `id_number` identifies a person, not a row.
    """
    rng = np.random.default_rng(seed)
    count = _count_entities(row_count, duplicate_fraction)
    household_indices = np.repeat(np.arange(count), rng.integers(1, 6, count))
    members = pl.DataFrame(
        {
            "household": household_indices,
            "first_name": _generate_first_names(rng, len(household_indices)),
        }
    )
    members = members.unique(maintain_order=True).head(count)
    people = _generate_household_columns(rng, count)[members["household"]]
    shares_phone = _generate_mask(rng, count, 0.5).gather(members["household"])
    people = people.with_columns(
        members["first_name"],
        phone=people["phone"].zip_with(shares_phone, _generate_phones(rng, count)),
    )
    people = _add_personal_columns(rng, people)
    people = people.with_columns(id_number=_generate_digits(rng, count, 9))
    dataset = _add_duplicates(rng, "Households", people, row_count)
    is_included = {"dob": has_birth_date, "id_number": has_id, "email": has_email}
    excluded_columns = [name for name in is_included if not is_included[name]]
    return dataset._replace(table=dataset.table.drop(excluded_columns))


def generate_customers_with_shared_categories(row_count: int, seed: int = 0) -> DuplicateSet:
    """Return distinct customers with a sequential id and three low-cardinality columns."""
    rng = np.random.default_rng(seed)
    countries = ["United States", "United Kingdom", "Germany", "Canada", "Australia"]
    table = _generate_distinct_people(rng, row_count).select(
        id=pl.int_range(1, row_count + 1).cast(pl.String),
        name=pl.col("first_name") + " " + pl.col("surname"),
        email="email",
        country=_sample_values(rng, countries, row_count, [10, 4, 3, 2, 1]),
        status=_sample_values(rng, ["active", "inactive", "suspended"], row_count, [16, 3, 1]),
        plan=_sample_values(rng, ["basic", "premium", "enterprise"], row_count, [6, 3, 1]),
    )
    return DuplicateSet("Customers with shared categories", table, np.arange(row_count))


# Pairs of tables


def _sample_overlapping_tables(
    rng: Generator, name: str, left: pl.DataFrame, right: pl.DataFrame, row_count: int
) -> LinkageSet:
    """Sample `row_count` rows from each of two aligned tables, so that every entity occurs."""
    entities = rng.permutation(len(left))
    left_entities = rng.permutation(entities[:row_count])
    right_entities = rng.permutation(entities[-row_count:])
    _, *row_indices = np.intersect1d(left_entities, right_entities, return_indices=True)
    true_pairs = np.column_stack(row_indices)
    return LinkageSet(name, left[left_entities], right[right_entities], true_pairs)


def _count_union_entities(row_count: int, overlap_fraction: float) -> int:
    if not 0 <= overlap_fraction <= 1:
        raise ValueError(f"overlap_fraction must be in [0, 1], got {overlap_fraction}.")
    return 2 * row_count - round(row_count * overlap_fraction)


def _format_cents(cents: np.ndarray) -> pl.Series:
    return pl.Series(np.char.mod("%.2f", cents / 100))


def generate_payments(row_count: int, seed: int = 0, overlap_fraction: float = 0.8) -> LinkageSet:
    """Return two ledgers of `row_count` payments. The right one has lags, fees and short memos."""
    rng = np.random.default_rng(seed)
    count = _count_union_entities(row_count, overlap_fraction)
    payee_count = max(10, count // 8)
    trades = ["Supplies", "Logistics", "Consulting", "Foods", "Insurance", "Energy", "Holdings"]
    payees = _generate_words(rng, payee_count) + " " + _sample_values(rng, trades, payee_count)
    purposes = _sample_values(rng, ["rent", "subscription", "services", "refund", "order"], count)
    details = _replace_randomly(rng, purposes, "invoice " + _generate_digits(rng, count, 5), 0.5)
    memos = _sample_zipf(rng, payees, count, offset=3) + " " + details
    dates = _generate_dates(rng, count, 2024, 1)
    cents = 100 + rng.lognormal(10, 1.2, count).astype(np.int64)
    cents = np.where(rng.random(count) < 0.3, (cents // 5_000 + 1) * 5_000, cents)
    left = pl.DataFrame(
        {"date": _format_dates(dates), "amount": _format_cents(cents), "memo": memos}
    )

    lag_days = np.minimum(rng.geometric(0.3, count) - 1, 10)
    fee_cents = rng.choice([0, 25, 50, 150, 300], count, p=[0.8, 0.05, 0.05, 0.05, 0.05])
    short_memos = _replace_randomly(rng, memos, memos.str.replace_all(r"\B[aeiou]", ""), 0.3)
    short_memos = _replace_randomly(rng, short_memos, short_memos.str.head(18), 0.4)
    right = pl.DataFrame(
        {
            "date": _format_dates(dates + lag_days),
            "amount": _format_cents(cents + fee_cents),
            "memo": short_memos.str.to_uppercase(),
        }
    )
    return _sample_overlapping_tables(rng, "Payments", left, right, row_count)


def _join_rows(values: pl.Series, lengths: np.ndarray, separator: str) -> pl.Series:
    """Split `values` into `len(lengths)` equal rows, and join the first `lengths[i]` of row i."""
    rows = values.reshape((len(lengths), -1)).arr.to_list()
    return rows.list.head(pl.lit(pl.Series(lengths))).list.join(separator)


def _generate_titles(rng: Generator, count: int) -> pl.Series:
    max_length = 11
    stop_words = pl.Series(["of", "for", "in", "the", "and", "with", "on", "a"])
    vocabulary = pl.concat([stop_words, _generate_words(rng, 8_000).str.to_lowercase()])
    words = _sample_zipf(rng, vocabulary, count * max_length, offset=2)
    return _join_rows(words, rng.integers(4, max_length + 1, count), " ")


def _generate_authors(rng: Generator, count: int) -> pl.Series:
    max_length = 4
    author_count = max(20, count)
    people = _generate_distinct_people(rng, author_count)
    names = _sample_zipf(rng, people["first_name"] + " " + people["surname"], count * max_length)
    return _join_rows(names, rng.integers(1, max_length + 1, count), ", ")


def generate_citations(row_count: int, seed: int = 0, overlap_fraction: float = 0.6) -> LinkageSet:
    """Return two bibliographies of `row_count` papers, in different citation styles.

    One paper in ten is a follow-up: an earlier paper's authors, and its title with a suffix.
    """
    rng = np.random.default_rng(seed)
    count = _count_union_entities(row_count, overlap_fraction)
    follow_up_count = count // 10
    original_count = count - follow_up_count
    parent_indices = rng.choice(original_count, follow_up_count, replace=False)
    source_indices = np.concatenate([np.arange(original_count), parent_indices])
    suffixes = _sample_values(rng, [" revisited", " II", ": new results", " at scale"], count)
    is_original = np.arange(count) < original_count
    titles = _generate_titles(rng, original_count).gather(source_indices)
    titles += suffixes.set(pl.Series(is_original), "")
    authors = _generate_authors(rng, original_count).gather(source_indices)
    years = rng.integers(1995, 2022, original_count)[source_indices]
    years = pl.Series(years + ~is_original * rng.integers(1, 4, count)).cast(pl.String)
    venue_count = 30
    venue_types = ["Journal of ", "International Conference on ", "Transactions on "]
    venues = _sample_values(rng, venue_types, venue_count) + _generate_words(rng, venue_count)
    venues = _sample_zipf(rng, venues + " " + _generate_words(rng, venue_count), count, offset=2)
    left = pl.DataFrame(
        {"title": titles.str.to_titlecase(), "authors": authors, "venue": venues, "year": years}
    )

    reversed_authors = authors.str.split(", ").list.reverse().list.join(", ")
    authors = _replace_randomly(rng, authors, reversed_authors, 0.3)
    author_pattern = r"(\w)\w* (\w+)"
    initials_first = authors.str.replace_all(author_pattern, "$1. $2")
    surnames_first = authors.str.replace_all(author_pattern, "$2 $1")
    abbreviations = venues.str.replace_all(r"(\w{4})\w+", "$1.")
    acronyms = venues.str.replace_all(r"[^A-Z]", "")
    right = pl.DataFrame(
        {
            "title": _add_typos(rng, titles, 0.2),
            "authors": _replace_randomly(rng, initials_first, surnames_first, 0.3),
            "venue": _remove_randomly(
                rng, _replace_randomly(rng, abbreviations, acronyms, 0.4), 0.15
            ),
            "year": _remove_randomly(rng, years, 0.15),
        }
    )
    return _sample_overlapping_tables(rng, "Citations", left, right, row_count)
