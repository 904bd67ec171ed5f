"""Source types, default columns and progress, which `match`, `dedupe` and `cluster` share."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import costheta as ct

NAMES = ["Acme Corp", "ACME Corporation", "Bolt"]


@pytest.mark.parametrize("index", [["north", "south", "west"], pd.Index(list("xyz"), name="id")])
def test_default_columns_exclude_pandas_index(index):
    series = pd.Series(NAMES, index, name="name")
    for source in (series, series.to_frame()):
        assert ct.dedupe(source)["group"].tolist() == [0, 0, 2]
        assert ct.match(source, ["Bolt"])[["left_row", "score"]].to_numpy().tolist() == [[2, 1]]
    table = pd.DataFrame({"v": [[1.0, 0], [1, 0], [0, 1]], "title": ["tea", "tea", "pot"]}, index)
    assert ct.cluster(table, k=2)["label"].tolist() == ["tea", "tea", "pot"]


def test_default_columns_use_pandas_index_when_no_column_has_text():
    table = pd.DataFrame({"count": [1, 2, 3]}, index=NAMES)
    assert ct.dedupe(table, scoring="cosine")["group"].tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    ("column_name", "is_id"),
    [("id", True), ("Customer ID", True), ("orderId", True), ("row_uuid", True), ("paid", False)],
)
def test_default_columns_exclude_id_column_unless_only_column(column_name, is_id):
    table = pl.DataFrame({column_name: ["3f9a-bc11", "77de-09fa", "a1b2-c3d4"], "name": NAMES})
    assert ct.dedupe(table)["group"].to_list() == ([0, 0, 2] if is_id else [0, 1, 2])
    assert ct.dedupe(table, on=[column_name, "name"])["keep"].all()
    assert ct.dedupe(table[[column_name]])["keep"].all()


@pytest.mark.parametrize("cells", [NAMES, [[1.0, 2], [2, 4], [2, -1]]], ids=["text", "vectors"])
def test_dedupe_returns_arrow_table_for_arrow_array(cells):
    for source in (pa.array(cells), pa.chunked_array([cells[:1], cells[1:]])):
        assert ct.dedupe(source)["group"].to_pylist() == [0, 0, 2]


def test_tasks_accept_array_with_no_rows(tmp_path):
    empty_array = np.empty((0, 3))
    np.save(tmp_path / "part.npy", empty_array)
    for source in (empty_array, tmp_path):
        assert ct.dedupe(source).shape == ct.cluster(source).shape == (0, 4)
        matches = ct.match(np.eye(3), source, keep_unmatched=True)
        assert matches["right_row"].to_list() == [None] * 3


@pytest.mark.parametrize("run_task", [ct.dedupe, ct.cluster])
def test_task_accepts_text_source_with_no_terms(run_task):
    assert run_task(pl.DataFrame(schema={"name": pl.String})).shape == (0, 4)
    assert run_task(["", " "])["score"].to_list() == [None, None]


def test_dedupe_detects_text_after_many_nulls():
    assert ct.dedupe([None] * 150 + NAMES)["group"].to_list()[149:] == [149, 150, 150, 152]


def test_dedupe_reads_selected_column_of_shard_list(tmp_path):
    paths = [str(tmp_path / f"{index}.parquet") for index in range(2)]
    for path, shard_vector in zip(paths, ([1.0, 0], [0.0, 1]), strict=True):
        pl.DataFrame({"v": [[1.0, 2], [2, -1]], "w": [shard_vector] * 2}).write_parquet(path)
    assert ct.dedupe(paths, on="v")["group"].to_list() == [0, 1, 0, 1]
    assert ct.dedupe(ct.Files(paths, column="w"))["group"].to_list() == [0, 0, 2, 2]


def test_dedupe_treats_names_of_nonexistent_shards_as_text():
    texts = ["missing.npy", "missing.npy"]
    assert ct.dedupe(texts)["text"].to_list() == texts


@pytest.mark.parametrize("run_task", [ct.dedupe, ct.cluster])
def test_task_reports_monotonic_progress_up_to_one(run_task):
    fractions = []
    run_task(np.random.default_rng(0).standard_normal((3000, 8)), progress=fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[-1] == pytest.approx(1)
