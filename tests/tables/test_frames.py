"""Conversion between frame libraries, and column lookup."""

import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from costheta.tables.columns import find_column
from costheta.tables.frames import convert_frame


def test_convert_frame_round_trips_pandas_dtypes():
    source = pd.DataFrame(
        {
            "text": ["a", None, "c"],
            "object": pd.Series(["a", None, "c"], dtype=object),
            "string": pd.array(["a", None, "c"], dtype="string"),
            "nullable": pd.array([2**60 + 1, None, 3], dtype="Int64"),
            "flag": pd.array([True, None, False], dtype="boolean"),
            "small": np.array([1, 2, 3], np.uint8),
            "real": np.array([0.1, np.nan, 3], np.float32),
            "size": pd.Categorical(["s", None, "l"], ["s", "m", "l"], ordered=True),
            "grade": pd.Categorical([3, 1, 3]),
            "band": pd.cut([1, 5, 9], 2),
            "day": pd.to_datetime(["2024-01-01", None, "2024-01-03"]).as_unit("s"),
            "at": pd.date_range("2024", periods=3, tz="Europe/Paris", unit="s"),
            "wait": pd.to_timedelta([1, 2, 3], unit="s"),
            "month": pd.period_range("2024-01", periods=3, freq="M"),
            "date": [datetime.date(2024, 1, 2)] * 3,
            "money": [decimal.Decimal("1.50")] * 3,
            "mixed": [7, "a", 2.5],
            "tags": [["a"], [], ["b", "c"]],
            "arrow": pd.array(["a", None, "c"], dtype=pd.ArrowDtype(pa.string())),
            7: [True, False, True],
        }
    )
    table = convert_frame(source)
    assert table.frame["mixed"].to_list() == ["7", "a", "2.5"]
    for row_indices in ([2, 1, 0], []):
        result = table.to_native_frame(table.frame[row_indices].with_columns(score=0.5))
        expected = source.iloc[row_indices].reset_index(drop=True).assign(score=0.5)
        pd.testing.assert_frame_equal(result, expected, check_exact=True)


def test_convert_frame_converts_pandas_index_to_column():
    source = pd.DataFrame({"name": ["a"]}, index=pd.Index([7], name="sku"))
    assert convert_frame(source).frame.to_dicts() == [{"sku": 7, "name": "a"}]
    assert source.columns.tolist() == ["name"]
    assert convert_frame(source.set_axis(["x"])).frame.to_dicts() == [{"index": "x", "name": "a"}]
    assert convert_frame(source.set_axis([7])).frame.columns == ["name"]


def test_convert_frame_round_trips_arrow_dtypes():
    source = pa.table(
        {
            "text": ["a", None],
            "kind": pa.array(["x", "y"]).dictionary_encode(),
            "tags": [["a"], None],
            "at": pa.array([1, 2], pa.timestamp("s")),
        }
    )
    table = convert_frame(source)
    assert table.to_native_frame(table.frame).equals(source)


def test_convert_frame_rejects_duplicate_column_names():
    with pytest.raises(ValueError, match="several columns named 'a'"):
        convert_frame(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_find_column_ignores_case_and_whitespace():
    frame = pl.DataFrame(schema=["Product Name", "id", "ID"])
    assert find_column(frame, " product_name") == "Product Name"
    assert find_column(frame, "ID") == "ID"
    with pytest.raises(ValueError, match=r"matches \['id', 'ID'\]"):
        find_column(frame, "Id")
    with pytest.raises(ValueError, match=r"mean 'Product Name'\? .*'Product Name', 'id', 'ID'"):
        find_column(frame, "prodct name")


def test_convert_frame_round_trips_uuids():
    ids = [uuid.UUID(int=5), uuid.UUID(int=6)]
    table = pd.DataFrame({"id": ids, "mixed": [7, ids[0]]})
    loaded = convert_frame(table)
    pd.testing.assert_frame_equal(loaded.to_native_frame(loaded.frame), table)
