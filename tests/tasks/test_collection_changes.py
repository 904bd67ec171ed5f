"""A stateful test: after any sequence of changes, a `Collection` equals a dict of its rows."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from polars.testing import assert_frame_equal

import costheta as ct
from costheta.tables import frames
from costheta.tasks.collection import changes, stored_segment
from tests.support import oracle


class Row(NamedTuple):
    title: str | None
    notes: str | None
    vector: list[int] | None
    size: int


SCHEMA = {
    "id": pl.String,
    "title": pl.String,
    "notes": pl.String,
    "vector": pl.Array(pl.Float32, 3),
    "size": pl.Int64,
}
WORDS = ["the", "of", "kettle", "kettles", "nettle", "settle", "wifi", "wi", "fi"]
WORDS += ["boots", "boost", "running", "runs", "5g", "7", "café"]
TEXT_QUERIES = ["kettle boots", "the", "xettle", "boosts of wifi", "wi fi 7", "cafe runner zebra"]
VECTOR_QUERIES = np.random.default_rng(0).integers(1, 4, (4, 3)) * [1, -1, 1]

IDS = st.sampled_from([f"{index:03}" for index in range(25)])
TEXTS = st.none() | st.lists(st.sampled_from(WORDS), max_size=4).map(" ".join)
VECTORS = st.none() | st.lists(st.integers(-2, 2), min_size=3, max_size=3)
ROWS = st.tuples(TEXTS, TEXTS, VECTORS, st.integers(0, 3)).map(Row._make)


def build_frame(rows_by_id):
    rows = [(row_id, *row) for row_id, row in rows_by_id.items()]
    return pl.DataFrame(rows, SCHEMA, orient="row")


class CollectionMachine(RuleBasedStateMachine):
    def __init__(self, on):
        super().__init__()
        self.options = {"on": on, "id": "id", "on_zero": "skip"}
        self.is_text = on != "vector"
        self.expected_rows = {}
        self.save_count = 0
        self.collection = ct.Collection(build_frame({}), **self.options)
        self.directory = tempfile.TemporaryDirectory()

    def teardown(self):
        self.directory.cleanup()

    def get_writer(self, use_second_handle):
        if use_second_handle and self.collection.path:
            return ct.Collection.open(self.collection.path)
        return self.collection

    @rule(rows=st.dictionaries(IDS, ROWS, max_size=12), use_second_handle=st.booleans())
    def upsert_rows(self, rows, use_second_handle):
        if not self.expected_rows and not self.is_text:  # the first vector sets the dimension count
            rows = {"first": Row("", "", [1, 1, 1], 0)} | rows
        replaced_ids = rows.keys() & self.expected_rows.keys()
        counts = self.get_writer(use_second_handle).upsert(build_frame(rows))
        assert counts == (len(rows) - len(replaced_ids), len(replaced_ids))
        for row_id in replaced_ids:
            del self.expected_rows[row_id]
        self.expected_rows |= rows
        self.collection.refresh()

    @rule(ids=st.lists(IDS, max_size=8), use_second_handle=st.booleans())
    def delete_rows(self, ids, use_second_handle):
        existing_ids = self.expected_rows.keys() & set(ids)
        assert self.get_writer(use_second_handle).delete(ids, missing_ok=True) == len(existing_ids)
        for row_id in existing_ids:
            del self.expected_rows[row_id]
        self.collection.refresh()

    @rule()
    def compact_collection(self):
        self.collection.compact()
        assert self.collection.info()["deleted_rows"] == 0

    @precondition(lambda self: self.save_count < 2)
    @rule()
    def save_collection(self):
        self.save_count += 1
        self.collection.save(Path(self.directory.name, str(self.save_count)))

    @precondition(lambda self: self.collection.path)
    @rule()
    def reopen_collection(self):
        self.collection = ct.Collection.open(self.collection.path)
        self.collection.verify()

    @invariant()
    def check_rows(self):
        assert len(self.collection) == len(self.expected_rows)
        assert_frame_equal(self.collection.to_frame(), build_frame(self.expected_rows))

    @invariant()
    def check_searches(self):
        for where in (None, {"size": {"<": 2}}):
            if self.is_text:
                self.check_text_search(where)
            else:
                self.check_vector_search(where)

    def check_text_search(self, where):
        """Compare with a rebuilt collection, which test_collection.py compares with the oracle."""
        rebuilt = ct.Collection(build_frame(self.expected_rows), **self.options)
        assert self.collection.blank_rows == rebuilt.blank_rows
        assert_frame_equal(
            self.collection.search(TEXT_QUERIES, k=3, where=where),
            rebuilt.search(TEXT_QUERIES, k=3, where=where),
            check_exact=True,
        )
        query_ids = list(self.expected_rows)[::3]
        assert_frame_equal(
            self.collection.similar(query_ids, k=2, where=where),
            rebuilt.similar(query_ids, k=2, where=where),
            check_exact=True,
        )

    def check_vector_search(self, where):
        rows = self.expected_rows.values()
        corpus = np.array([row.vector or [0, 0, 0] for row in rows]).reshape(-1, 3)
        row_mask = np.array([where is None or row.size < 2 for row in rows], bool)
        score_matrix = oracle.compute_scores(VECTOR_QUERIES, corpus)
        query_indices, row_indices, scores = oracle.find_hits(score_matrix, 3, None, row_mask)
        hits = self.collection.search(VECTOR_QUERIES, k=3, where=where)
        assert hits["query"].to_list() == query_indices.tolist()
        assert_frame_equal(hits[:, 3:], build_frame(self.expected_rows)[row_indices])
        np.testing.assert_allclose(hits["score"], scores, rtol=0, atol=1.1e-12)


@pytest.mark.parametrize("on", [{"title": 2, "notes": 1}, "vector"], ids=["text", "vectors"])
@pytest.mark.parametrize("segment_size", ["default", "tiny"])
def test_collection_equals_dict_model_after_any_changes(
    monkeypatch, force_screen, on, segment_size
):
    if segment_size == "tiny":  # many batches and segments, each with a stored screen
        force_screen("int8")
        monkeypatch.setattr(frames, "BATCH_BYTES", 200)
        monkeypatch.setattr(changes, "MAX_SEGMENT_BYTES", 2500)
        monkeypatch.setattr(changes, "MERGE_SIZE_RATIO", 0.5)
        monkeypatch.setattr(changes, "MIN_UNMERGED_BYTES", 0)
        monkeypatch.setattr(changes, "MAX_DELETED_FRACTION", 0.7)
        monkeypatch.setattr(stored_segment, "MIN_BYTES_TO_STORE_PREPARED", 0)
    machine_settings = settings(
        max_examples=12,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: CollectionMachine(on), settings=machine_settings)
