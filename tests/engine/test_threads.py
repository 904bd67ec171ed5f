"""The engine inside a host process: concurrent calls, thread limits, fork and interrupts."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import costheta as ct
from costheta.engine import hits, threads
from tests.support import samples
from tests.support.subprocesses import run_python

ROWS = samples.make_embeddings(np.random.default_rng(0), 6000, 64).astype(np.float32)


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_concurrent_calls_return_same_results_as_serial_calls():
    index = ct.Index(ROWS)
    calls = [
        lambda: index.search(ROWS[:500]),
        lambda: index.search(ROWS[7]),
        lambda: ct.neighbors(ROWS),
        lambda: ct.pairs(ROWS),
        lambda: ct.matrix(ROWS[:600]).tobytes(),
    ]
    expected = [call() for call in calls]
    initial_thread_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(lambda call: call(), calls * 5)) == expected * 5
    assert get_blas_thread_counts() == initial_thread_counts


def test_matrix_returns_same_bits_from_overlapping_calls():
    expected = ct.matrix(ROWS[:600]).tobytes()
    initial_thread_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(6) as executor:
        is_equal = executor.map(lambda _: ct.matrix(ROWS[:600]).tobytes() == expected, range(300))
        assert sum(is_equal) == 300
    assert get_blas_thread_counts() == initial_thread_counts


def test_search_restores_blas_thread_counts():
    run_python("""
import numpy as np, threadpoolctl, costheta as ct
controller = threadpoolctl.ThreadpoolController()
expected = [pool["num_threads"] for pool in controller.info()]
rows = np.random.default_rng(0).standard_normal((9000, 64)) / np.arange(1, 65)
for _ in range(5):
    ct.Index(rows).search(rows)
    ct.matrix(rows[:999])
assert [pool["num_threads"] for pool in controller.info()] == expected
""")


@pytest.mark.parametrize("thread_limit", [1, 3])
def test_search_uses_exactly_thread_limit(monkeypatch, thread_limit):
    thread_ids = set()
    barrier = threading.Barrier(thread_limit, timeout=60)

    def score_dense_pairs(*args, original=hits.score_dense_pairs):
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait()
        return original(*args)

    monkeypatch.setattr(hits, "score_dense_pairs", score_dense_pairs)
    with ct.limit_threads(thread_limit):
        ct.search(ROWS, ROWS)
    assert len(thread_ids) == thread_limit


def test_thread_count_prefers_limit_threads_then_costheta_then_omp_variable(monkeypatch):
    monkeypatch.delenv("COSTHETA_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert ct.thread_count() == 1
    monkeypatch.setenv("COSTHETA_THREADS", "5")
    with ct.limit_threads(3):
        assert ct.thread_count() == 3
    assert ct.thread_count() == 5


def test_thread_count_rejects_non_integer_environment_variable(monkeypatch):
    monkeypatch.setenv("COSTHETA_THREADS", "many")
    with pytest.raises(ValueError, match=r"COSTHETA_THREADS.*'many'"):
        ct.thread_count()


@pytest.mark.parametrize(("cpu_max", "expected"), [("250000 100000\n", 3), ("max 100000\n", None)])
def test_read_cgroup_cpu_quota_parses_cpu_max(tmp_path, cpu_max, expected):
    (tmp_path / "cpu.max").write_text(cpu_max)
    assert threads._read_cgroup_cpu_quota(tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_search_starts_new_threads_after_fork():
    code = """
import multiprocessing, threading, numpy as np, costheta as ct
rows = np.random.default_rng(0).standard_normal((6000, 64), np.float32)
index = ct.Index(rows)
def run_search(_):
    return index.search(rows), threading.active_count()
expected = run_search(0)[0]
with multiprocessing.get_context("fork").Pool(2) as pool:
    for matches, thread_count in pool.map_async(run_search, range(4)).get(120):
        assert matches == expected and thread_count > 1
"""
    run_python(code, COSTHETA_THREADS="2")


def test_neighbors_runs_in_thread_after_main_thread_exits():
    code = """
import threading, numpy as np, costheta as ct
rows = np.random.default_rng(0).standard_normal((6000, 64), np.float32)
expected = ct.neighbors(rows)
def search_after_exit():
    threading.main_thread().join()
    print(ct.neighbors(rows) == expected)
threading.Thread(target=search_after_exit).start()
"""
    assert run_python(code, COSTHETA_THREADS="2").stdout == "True\n"


@pytest.mark.parametrize(
    "function",
    [ct.neighbors, ct.pairs, ct.groups, lambda rows, **options: ct.search(rows, rows, **options)],
)
def test_sigint_cancels_all_threads_early(function):
    rows = samples.make_noise(np.random.default_rng(1), 60_000, 64).astype(np.float32)
    fractions = []

    def interrupt_on_third_call(fraction):
        fractions.append(fraction)
        if len(fractions) == 3:
            signal.raise_signal(signal.SIGINT)

    with ct.limit_threads(2):
        with pytest.raises(KeyboardInterrupt):
            function(rows, progress=interrupt_on_third_call)
        assert ct.search(ROWS[:500], ROWS, k=1).right.tolist() == [*range(500)]
    assert fractions[-1] < 0.2
