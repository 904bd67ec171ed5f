"""A collection stores every value without loss, or raises an error and stays unchanged."""

import copy
import datetime as dt
import pickle
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import costheta as ct
from costheta.datasets.loading import load_dataset

SAMPLE_DATE, NAIVE_DATETIME = dt.date(2024, 1, 2), dt.datetime(2024, 1, 2, 12, 30, 1, 5)
ZONED_DATETIME = NAIVE_DATETIME.replace(tzinfo=ZoneInfo("Europe/Paris"))
LARGE_INTEGER = 2**60 + 1

COLUMNS_BY_DTYPE = {
    "null": pl.Series([None]),
    "boolean": pl.Series([True]),
    "int8": pl.Series([-5], dtype=pl.Int8),
    "int64": pl.Series([LARGE_INTEGER]),
    "uint64": pl.Series([2**63 + 5], dtype=pl.UInt64),
    "float32": pl.Series([0.1], dtype=pl.Float32),
    "float64": pl.Series([0.123456789012]),
    "decimal": pl.Series([Decimal("12345678901234567.89")]),
    "date": pl.Series([SAMPLE_DATE]),
    "datetime": pl.Series([NAIVE_DATETIME]),
    "zoned": pl.Series([ZONED_DATETIME]),
    "time": pl.Series([dt.time(1, 2, 3)]),
    "duration": pl.Series([dt.timedelta(1)]),
    "binary": pl.Series([b"\xff"]),
    "string": pl.Series([" 007 "]),
    "category": pl.Series(["x"], dtype=pl.Categorical),
    "enum": pl.Series(["w"], dtype=pl.Enum(["z", "w"])),
    "list": pl.Series([["a", None]]),
    "array": pl.Series(np.ones((1, 2, 2))),
    "struct": pl.Series([{"a": 1, "b": ["x"]}]),
}


@pytest.fixture(autouse=True)
def disable_segment_merging(monkeypatch):
    """Keep old segments, so that they must be cast to the widened dtypes."""
    monkeypatch.setattr("costheta.tasks.collection.changes.MIN_UNMERGED_BYTES", 0)
    monkeypatch.setattr("costheta.tasks.collection.changes.MERGE_SIZE_RATIO", 0.5)


def make_table(ids, **columns):
    return pl.DataFrame({"id": ids, "text": ["kettle"] * len(ids), **columns})


def upsert_and_reopen(path, initial_rows, *later_tables, on="text"):
    """Return the final rows, after checking that reopening and compaction preserve them."""
    collection = ct.Collection.create(path, initial_rows, on=on, id="id")
    for rows in later_tables:
        collection.upsert(rows)
    frame = ct.Collection.open(path).to_frame()
    assert_frame_equal(collection.to_frame(), frame, check_exact=True)
    collection.compact()
    assert_frame_equal(ct.Collection.open(path).to_frame(), frame, check_exact=True)
    return frame


def test_upsert_preserves_every_dtype_with_null_for_omitted_columns(tmp_path):
    rows = make_table([1], **COLUMNS_BY_DTYPE, **{"": [1], "*": [2], "^a$": [3]})
    frame = upsert_and_reopen(tmp_path, rows, make_table([2]), rows.with_columns(id=3))
    assert frame.schema == rows.schema
    assert frame.rows() == [rows.row(0), (2, "kettle", *[None] * 23), (3, *rows.row(0)[1:])]


def test_upsert_parses_csv_as_stored_dtypes(tmp_path):
    names = set(COLUMNS_BY_DTYPE) - {
        "null",
        "duration",
        "binary",
        "list",
        "array",
        "struct",
        "string",
    }
    rows = make_table([1], **{name: COLUMNS_BY_DTYPE[name] for name in sorted(names)})
    rows.with_columns(id=2).rename(str.upper).write_csv(tmp_path / "new.csv")
    frame = upsert_and_reopen(tmp_path / "saved", rows, tmp_path / "new.csv")
    assert_frame_equal(frame.drop("id"), pl.concat([rows, rows]).drop("id"), check_exact=True)


@pytest.mark.parametrize("old", sorted(set(COLUMNS_BY_DTYPE) - {"string", "category", "enum"}))
def test_upsert_is_lossless_or_raises_for_every_dtype_pair(old):
    for new in set(COLUMNS_BY_DTYPE) - {"string"}:
        collection = ct.Collection(make_table([1], cell=COLUMNS_BY_DTYPE[old]), on="text", id="id")
        expected = [*COLUMNS_BY_DTYPE[old].to_list(), *COLUMNS_BY_DTYPE[new].to_list()]
        try:
            collection.upsert(make_table([2], cell=COLUMNS_BY_DTYPE[new]))
        except ValueError as error:
            assert "Column 'cell'" in str(error)
            assert new not in (old, "null")
            expected.pop()
        else:
            if {old, new} == {"date", "datetime"}:
                expected[expected.index(SAMPLE_DATE)] = dt.datetime(2024, 1, 2)
            if old == "decimal" and new.startswith("float"):
                expected[1] = Decimal(COLUMNS_BY_DTYPE[new].cast(pl.String)[0])
        assert collection.to_frame()["cell"].to_list() == expected, new


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (COLUMNS_BY_DTYPE["int8"], [300], [-5, 300]),
        ([1], [2.5], [1.0, 2.5]),
        ([1], [np.nan], [1, None]),
        ([1], ["1,200.50"], [1.0, 1200.5]),
        ([1], [""], [1, None]),
        (pl.Series([0.5], dtype=pl.Float32), ["0.123456789012"], [0.5, 0.123456789012]),
        ([Decimal("1.10")], ["1.125"], [Decimal("1.100"), Decimal("1.125")]),
        ([SAMPLE_DATE], [NAIVE_DATETIME.isoformat()], [dt.datetime(2024, 1, 2), NAIVE_DATETIME]),
        ([ZONED_DATETIME], [NAIVE_DATETIME.isoformat()], [ZONED_DATETIME, ZONED_DATETIME]),
        ([ZONED_DATETIME], [ZONED_DATETIME.astimezone(dt.UTC)], [ZONED_DATETIME, ZONED_DATETIME]),
        (["a"], [2.0], ["a", "2"]),
        (["a"], [SAMPLE_DATE], ["a", "2024-01-02"]),
        (COLUMNS_BY_DTYPE["enum"], ["new"], ["w", "new"]),
        ([False], ["y"], [False, True]),
        ([[]], [["a"]], [[], ["a"]]),
        ([{"a": 1}], [{"b": "x", "a": 0.5}], [{"a": 1.0, "b": None}, {"a": 0.5, "b": "x"}]),
        (pl.Series([None], dtype=pl.Float64), ["a"], [None, "a"]),
    ],
)
def test_upsert_widens_dtype(tmp_path, old, new, expected):
    cells = upsert_and_reopen(tmp_path, make_table([1], cell=old), make_table([2], cell=new))[
        "cell"
    ].to_list()
    assert cells == expected
    assert list(map(type, cells)) == list(map(type, expected))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ([1], ["007"], "'007' in row 1 would lose its leading zero"),
        ([1], ["123456789012345678901"], "would lose its last digits"),
        ([1], ["many"], "'many' in row 1, which is not a number"),
        ([NAIVE_DATETIME], [ZONED_DATETIME.isoformat()], "would lose its time zone"),
        ([NAIVE_DATETIME], ["2024-01-02 03:04:05.000000001"], "would lose its nanoseconds"),
        ([ZONED_DATETIME], ["2024-10-27 02:30"], "nonexistent in the time zone Europe/Paris"),
        ([LARGE_INTEGER], [0.5], "dtype Int64, and the new rows have dtype Float64"),
        (["a"], COLUMNS_BY_DTYPE["duration"], "dtype String, and the new rows have dtype Duration"),
        ([None], pl.Series([2**100], dtype=pl.Int128), "an Arrow file cannot"),
    ],
)
def test_create_rejects_lossy_conversion_between_batches(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        upsert_and_reopen(tmp_path, [make_table([1], cell=old), make_table([2], cell=new)])


@pytest.mark.parametrize("new", [[2, 3], ["2", "3"], [2.0, 3.0]])
@pytest.mark.parametrize(
    "old", [[1, 2], ["1", "2"], [1.0, 2.0], pl.Series(["1", "2"], dtype=pl.Enum(["1", "2"]))]
)
def test_upsert_matches_ids_across_integer_string_and_float_dtypes(old, new):
    collection = ct.Collection(make_table(old), on="text", id="id")
    assert collection.upsert(make_table(new)) == (1, 1)
    assert collection.delete(pd.Series(new)) == 2
    assert collection.to_frame()["id"].to_list() == [old[0]]


def test_collection_rejects_invalid_ids():
    collection = ct.Collection(make_table([0, 1, 97]), on="text", id="id")
    for ids in (True, np.array([True, False]), None, b"a", make_table([1])):
        with pytest.raises(TypeError, match="An id is a string or an integer"):
            collection.delete(ids)
    for ids in ([np.nan], [True], [""]):
        with pytest.raises(ValueError, match="Column 'id'"):
            collection.upsert(make_table(ids))
    assert len(collection) == 3


VECTORS = {
    "float16": np.array([[0.5, 2]], np.float16),
    "float32": np.array([[0.1, 2]], np.float32),
    "int8": np.array([[-3, 2]], np.int8),
    "list": [[0.123456789012, 300.0]],
    "text": ["[0.25 7]"],
}


@pytest.mark.parametrize("old", VECTORS)
def test_upsert_preserves_vectors_for_every_dtype_pair(tmp_path, old):
    cells = [VECTORS[old], *VECTORS.values(), [None], [""]]
    tables = [make_table([row_id], vector=cell) for row_id, cell in enumerate(cells)]
    stored_vectors = upsert_and_reopen(tmp_path, *tables, on="vector")["vector"]
    values = [[0.25, 7] if isinstance(cell[0], str) else cell[0] for cell in cells[:-2]]
    vectors = np.array(values, float)
    if old != "text":
        assert stored_vectors.to_list() == [*vectors.tolist(), None, None]
    collection = ct.Collection.open(tmp_path)
    assert collection.blank_rows == 2
    scores = collection.search([1, 0]).sort("id")["score"]
    np.testing.assert_allclose(scores, vectors[:, 0] / np.hypot(*vectors.T), rtol=0, atol=1e-12)


def test_search_parses_vector_literals_independently_of_first_row(tmp_path):
    collection = ct.Collection.create(
        tmp_path, make_table([1, 2, 3], vector=["[1, 0]", "0, 1", "[1 1]"]), on="vector", id="id"
    )
    collection.delete(1)
    assert collection.search([0, 1])["id"].to_list() == [2, 3]


def test_upsert_widens_each_of_several_vector_columns(tmp_path):
    initial_rows = make_table([1], a=VECTORS["int8"], b=[[1.0, 0.0]])
    frame = upsert_and_reopen(
        tmp_path, initial_rows, make_table([2], a=[None], b=VECTORS["float16"]), on=["a", "b"]
    )
    assert frame["a", "b"].rows() == [([-3, 2], [1, 0]), (None, [0.5, 2])]
    scores = ct.Collection.open(tmp_path).search([1, 0]).sort("id")["score"]
    np.testing.assert_allclose(scores, [(1 - 3 / 13**0.5) / 2, 0.5 / 4.25**0.5 / 2**0.5])


@pytest.mark.parametrize(("on", "query"), [("text", "kettle"), ("vector", [1, 0])])
def test_search_preserves_schema_of_empty_collection(tmp_path, on, query):
    rows = make_table([1], vector=VECTORS["float32"])
    collection = ct.Collection.create(tmp_path, rows.clear(), on=on, id="id")
    for _ in range(2):
        for empty_source in ([], pl.DataFrame(), pd.DataFrame({"other": []})):
            assert collection.upsert(empty_source) == (0, 0)
        assert_frame_equal(ct.Collection.open(tmp_path).search(query)[:, 3:], rows.clear())
        collection.upsert(rows)
        assert_frame_equal(ct.Collection.open(tmp_path).search(query)[:, 3:], rows)
        collection.delete(1)


@pytest.mark.parametrize("frame_constructor", [pd.DataFrame, pa.table])
def test_to_frame_widens_native_dtypes_for_new_rows(frame_constructor):
    initial_rows = (
        make_table([1]).to_pandas().assign(size=pd.Categorical(["S"]), time=[NAIVE_DATETIME])
    )
    initial_rows = initial_rows.astype({"time": "datetime64[s]"})
    collection = ct.Collection(frame_constructor(initial_rows), on="text", id="id")
    timestamp = NAIVE_DATETIME.replace(microsecond=1000)
    collection.upsert(make_table([2], size=["XL"], time=[timestamp]))
    for candidate in (collection, pickle.loads(pickle.dumps(collection))):
        rows = candidate.to_frame()
        assert type(rows) is type(frame_constructor(initial_rows))
        assert pl.DataFrame(rows).row(1) == (2, "kettle", "XL", timestamp)


def test_upsert_accepts_frames_and_streams_of_every_library(tmp_path):
    later_tables = (
        make_table([2]).to_pandas().set_index("id"),
        make_table([3]).to_arrow().to_reader(),
    )
    frame = upsert_and_reopen(
        tmp_path, make_table([1]).to_arrow(), *later_tables, make_table([4]).lazy()
    )
    assert_frame_equal(frame, make_table([1, 2, 3, 4]))


def test_copy_and_pickle_preserve_collection_state(tmp_path):
    collection = ct.Collection(make_table([1, 2, 3, 4, 5]), on="text", id="id")
    collection.delete(5)
    collection.search("kettle")
    for duplicate in (copy.copy(collection), pickle.loads(pickle.dumps(collection))):
        duplicate.delete(1)
        assert duplicate.search("kettle")["id"].to_list() == [2, 3, 4]
    collection.save(tmp_path)
    pickle.loads(pickle.dumps(collection)).delete(2)
    assert ct.Collection.open(tmp_path).search("kettle")["id"].to_list() == [1, 3, 4]


def test_iter_batches_releases_unreferenced_columns(tmp_path, monkeypatch):
    vectors = np.random.default_rng(0).random((4000, 256), np.float32)
    pl.DataFrame({"id": range(4000), "vector": vectors}).write_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr("costheta.tables.frames.BATCH_BYTES", 1 << 18)
    initial_bytes = pa.total_allocated_bytes()
    ids = [batch["id"] for batch in load_dataset(tmp_path / "rows.parquet", "rows").iter_batches()]
    assert len(ids) > 10
    assert pa.total_allocated_bytes() - initial_bytes < vectors.nbytes / 4
