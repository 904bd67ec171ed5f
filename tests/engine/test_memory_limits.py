"""A result that cannot fit in memory raises `TooLargeError`, which names an alternative."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import costheta as ct
from costheta.engine import memory

ROWS = np.random.default_rng(0).standard_normal((3000, 4), np.float32)


@pytest.fixture
def low_memory(monkeypatch):
    """Limit the available memory to about 400,000 hits."""
    monkeypatch.setattr(memory, "_MAX_UNCHECKED_BYTES", 1_000_000)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 20_000_000)


def to_padded_sparse(rows):
    return sparse.csr_array(np.pad(rows, ((0, 0), (0, 30))))


def test_matrix_raises_when_larger_than_any_memory():
    for rows in (np.ones((3_000_000, 1), np.float32), sparse.eye_array(3_000_000, format="csr")):
        with pytest.raises(ct.TooLargeError, match=r"3,000,000 by 3,000,000.*iter_pairs"):
            ct.matrix(rows)


@pytest.mark.parametrize("convert_rows", [np.asarray, to_padded_sparse])
@pytest.mark.parametrize(
    "run_search",
    [
        lambda rows: ct.pairs(rows, min_score=0),
        lambda rows: ct.search(rows, rows, k=2000),
        lambda rows: ct.neighbors(rows, k=250),
        lambda rows: ct.Index(rows).search(rows, k=None),
    ],
)
def test_search_raises_when_hits_exceed_memory(run_search, convert_rows, low_memory):
    with pytest.raises(ct.TooLargeError, match="stream them with iter_pairs"):
        run_search(convert_rows(ROWS))


def test_pairs_raises_early_when_hits_exceed_memory(low_memory):
    fractions = []
    with pytest.raises(MemoryError):
        ct.pairs(np.tile(ROWS, (10, 1)), min_score=0.9, progress=fractions.append)
    assert max(fractions, default=0) < 0.03


def test_iter_pairs_streams_hits_that_exceed_memory(low_memory):
    pair_count = sum(len(chunk.score) for chunk in ct.iter_pairs(ROWS, min_score=0))
    expected_count = np.count_nonzero(np.triu(ROWS @ ROWS.T >= 0, 1))
    assert abs(pair_count - expected_count) < 10


def test_pairs_returns_result_that_fits_when_first_rows_have_all_hits(low_memory):
    distinct_rows = np.tile(ROWS, (3, 1)) - np.arange(3).repeat(3000)[:, None]
    rows = np.vstack([np.ones((800, 4)), distinct_rows])
    assert len(ct.pairs(rows, min_score=1).score) == 800 * 799 // 2


@pytest.mark.parametrize(("limit", "expected_bytes"), [("max", 8192), ("5000", 2500)])
def test_get_available_bytes_respects_cgroup_limit(tmp_path, limit, expected_bytes):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(
        "MemTotal: 90 kB\nMemAvailable:   7 kB\nSwapFree: 1 kB\n"
    )
    cgroup_directory = tmp_path / "sys/fs/cgroup"
    cgroup_directory.mkdir(parents=True)
    (cgroup_directory / "memory.max").write_text(limit)
    (cgroup_directory / "memory.current").write_text("3000\n")
    (cgroup_directory / "memory.stat").write_text("anon 2500\ninactive_file 400\nactive_file 100\n")
    assert memory.get_available_bytes(tmp_path) == expected_bytes


def test_get_available_bytes_is_finite_on_this_platform():
    assert 10**6 < memory.get_available_bytes() < 10**15


def test_search_does_not_densify_sparse_queries_against_dense_corpus():
    queries = sparse.eye_array(20_000, format="csr")
    corpus = np.ones((2, 20_000))
    corpus[1, ::2] = 2
    ct.search(queries[:2000], corpus, k=1)  # compiles the kernels
    tracemalloc.start()
    matches = ct.search(queries, corpus, k=1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert matches.right.tolist() == [1, 0] * 10_000
    assert peak_bytes < 100e6
