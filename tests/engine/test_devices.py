"""Behavior specific to searches on a device. `test_search_oracle.py` covers devices too."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import costheta as ct
from tests.support import accelerators, oracle, samples
from tests.support.hard_pairs import HARD_PAIRS, check_hard_pair
from tests.support.paths import REPOSITORY_ROOT

torch = pytest.importorskip("torch")

requires_cuda = pytest.mark.skipif(accelerators.is_interpreted(), reason="there is no CUDA device")


@pytest.fixture(params=accelerators.SCREEN_TYPES)
def device_spy(request, force_screen):
    return force_screen(request.param)


@pytest.fixture
def triton_spy(force_screen):
    return force_screen("triton")


def to_tensor(values):
    return torch.tensor(values, device=accelerators.get_torch_device())


def make_embeddings(row_count):
    return samples.make_embeddings(np.random.default_rng(0), row_count, 48).astype(np.float32)


@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize(
    ("dtype", "dimension_count"), [(np.float32, 203), (np.float64, 203), (np.float32, 8300)]
)
def test_triton_scores_are_bitwise_equal_to_cpu_scores(triton_spy, dtype, dimension_count, metric):
    rows = samples.make_noise(np.random.default_rng(1), 12, dimension_count).astype(dtype)
    matches = ct.search(rows[:5], rows, k=None, metric=metric)
    assert matches == ct.search(rows[:5], rows, k=None, metric=metric, device="cpu")
    assert triton_spy.scan_counts["triton"]


@pytest.mark.parametrize("case", HARD_PAIRS, ids=lambda case: case["name"])
def test_triton_search_scores_hard_pairs(triton_spy, case):
    if accelerators.is_interpreted() and case.get("repeat", 1) > 1000:
        pytest.skip("too many dimensions for the interpreter")
    check_hard_pair(case, lambda left, right: ct.search(left, right, k=None).score[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "int64", "bool"])
def test_search_supports_tensor_dtype(device_spy, dtype):
    rows = (100 * to_tensor(make_embeddings(200))).round()
    rows = (rows > 0) if dtype == "bool" else rows.to(getattr(torch, dtype))
    host_rows = rows.cpu().double().numpy()
    assert ct.search(rows[:5], rows) == ct.search(host_rows[:5], host_rows, device="cpu")


def test_search_supports_strided_and_differentiable_tensors(device_spy):
    rows = make_embeddings(200)
    expected = ct.search(rows[3], rows, device="cpu")
    column_major_rows = to_tensor(rows.T.copy()).T
    padded_rows = to_tensor(np.pad(rows, ((0, 0), (1, 2)), constant_values=np.nan))
    for corpus in (column_major_rows, padded_rows[:, 1:-2], to_tensor(rows).requires_grad_()):
        assert ct.search(corpus[3], corpus) == expected


def test_search_accepts_tensor_masks(device_spy):
    rows = make_embeddings(200)
    where = rows[:, 0] > 0
    exclude = np.eye(3, 200, dtype=bool)
    matches = ct.search(
        to_tensor(rows[:3]), rows, where=to_tensor(where), exclude=to_tensor(exclude)
    )
    assert matches == ct.search(rows[:3], rows, where=where, exclude=exclude, device="cpu")


@pytest.mark.parametrize(
    ("value", "message"), [(0, "is all zeros"), (np.nan, "has a NaN"), (np.inf, "has a NaN")]
)
def test_triton_search_names_invalid_rows(triton_spy, value, message):
    valid_rows = make_embeddings(150)
    invalid_rows = valid_rows.copy()
    invalid_rows[[2, 140]] = value
    with pytest.raises(ValueError, match=rf"corpus row 2 \(and 1 more\) {message}"):
        ct.search(to_tensor(valid_rows), to_tensor(invalid_rows))
    with pytest.raises(ValueError, match=f"queries row 2 {message}"):
        ct.Index(valid_rows).search(to_tensor(invalid_rows[:3]))


def test_index_and_its_pickle_are_unaffected_by_mutation_of_input_tensor(device_spy):
    rows = to_tensor(make_embeddings(200))
    queries = rows[:3].clone()
    index = ct.Index(rows)
    expected = ct.search(queries, rows, device="cpu")
    rows[:] = 1
    assert index.search(queries) == expected
    assert pickle.loads(pickle.dumps(index)).search(queries) == expected


def test_search_graph_does_not_reuse_previous_queries_or_mask(triton_spy, monkeypatch):
    rows = make_embeddings(300)
    device_index = ct.Index(rows)
    cpu_index = ct.Index(rows, device="cpu")
    monkeypatch.delattr("costheta.engine.gpu_join.GpuJoin")
    for i, where in enumerate([None, rows[:, 0] > 0, rows[:, 1] > 0, None]):
        queries = rows[i : i + 2]
        assert device_index.search(queries, where=where) == cpu_index.search(queries, where=where)


def test_search_graph_falls_back_when_ties_overflow_hit_buffer(triton_spy):
    rows = np.arange(1.0, 601.0)[:, None] * [3, 4]
    assert ct.Index(rows).search([6, 8], k=2).right.tolist() == [0, 1]


def test_search_streams_corpus_larger_than_device_memory(device_spy, monkeypatch):
    rows = make_embeddings(500)
    rows[400:410] = rows[7]
    accelerators.limit_device_memory(monkeypatch, 1000)
    is_triton = device_spy.screen_type == "triton"
    uploaded_row_counts = []
    if is_triton:
        from costheta.engine.gpu import shard

        def upload_rows(values, device, original=shard.upload_rows):
            uploaded_row_counts.append(len(values))
            return original(values, device)

        monkeypatch.setattr(shard, "upload_rows", upload_rows)
    assert ct.Index(rows).search(rows[:9]) == ct.search(rows[:9], rows, device="cpu")
    assert max(uploaded_row_counts, default=0) == (128 if is_triton else 0)
    assert ct.neighbors(rows, k=3) == ct.neighbors(rows, k=3, device="cpu")
    assert ct.pairs(rows, min_score=0.8) == ct.pairs(rows, min_score=0.8, device="cpu")


def test_index_search_succeeds_after_device_memory_is_exhausted(device_spy, monkeypatch):
    rows = make_embeddings(200)
    index = ct.Index(rows)
    accelerators.limit_device_memory(monkeypatch, 1000)
    assert index.search(rows[:2]) == ct.search(rows[:2], rows, device="cpu")


def test_upload_rows_preserves_values_across_staging_buffers(triton_spy, monkeypatch):
    monkeypatch.setattr("costheta.engine.gpu.shard._STAGING_BYTES", 5000)
    rows = make_embeddings(200).astype(np.float16)[::-1]
    assert ct.search(rows[:3], rows) == ct.search(rows[:3], rows, device="cpu")


def test_triton_screen_switches_to_float16_when_int8_cannot_prune(triton_spy, monkeypatch):
    monkeypatch.setattr("costheta.engine.gpu.scan.MIN_ROUND_HITS", 1)  # as with many queries
    rows = samples.make_shared_direction_rows(np.random.default_rng(2), 4000, 64)
    exclude = np.eye(64, 4000, dtype=bool)
    matches = ct.search(rows[:64], rows, k=1, exclude=exclude)
    assert triton_spy.scan_counts[torch.int8]
    assert triton_spy.scan_counts[torch.float16]
    assert triton_spy.scored_pair_count < 0.2 * 64 * 4000
    assert matches == ct.search(rows[:64], rows, k=1, exclude=exclude, device="cpu")


@pytest.mark.parametrize(
    "make_rows", [samples.make_noise, samples.make_embeddings, samples.make_duplicate_rows]
)
def test_device_screen_prunes_95_percent_of_pairs(device_spy, make_rows):
    rows = make_rows(np.random.default_rng(3), 6000, 96).astype(np.float32)
    matches = ct.search(rows[:100], rows, k=3)
    oracle.assert_same_hits(matches, oracle.find_hits(oracle.compute_scores(rows[:100], rows), 3))
    assert device_spy.scan_counts[device_spy.screen_type]
    assert 0 < device_spy.scored_pair_count < 0.05 * 100 * 6000


def test_progress_increases_monotonically_to_one_on_device(device_spy):
    fractions = []
    ct.neighbors(make_embeddings(300), k=1, progress=fractions.append)
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] <= fractions[-1] == 1


def test_torch_screen_serializes_threads_on_unsafe_device(force_screen, monkeypatch):
    from costheta.engine.screens import torch_tiles

    force_screen("torch")
    monkeypatch.setattr(torch_tiles, "THREAD_SAFE_DEVICE_TYPES", ())
    lock_states = []

    def record_lock_state(*arguments, original=torch.from_numpy):
        lock_states.append(torch_tiles._device_lock.locked())
        return original(*arguments)

    monkeypatch.setattr(torch, "from_numpy", record_lock_state)
    rows = make_embeddings(300)
    with ct.limit_threads(1):
        assert ct.search(rows, rows) == ct.search(rows, rows, device="cpu")
    assert set(lock_states) == {True}


def test_search_is_exact_under_autocast_and_reduced_matmul_precision(device_spy):
    rows = samples.make_near_ties(np.random.default_rng(4), 300, 64).astype(np.float32)
    device_type = accelerators.get_torch_device().type
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device_type, torch.bfloat16), torch.inference_mode():
            matches = ct.search(to_tensor(rows[:64]), to_tensor(rows))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert matches == ct.search(rows[:64], rows, device="cpu")


def test_kernels_fit_shared_memory_when_compiled_for_ampere_and_hopper():
    pytest.importorskip("triton")
    script_path = REPOSITORY_ROOT / "tests/support/compile_gpu_kernels.py"
    process = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", script_path, "86", "90"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        check=True,
        stdout=subprocess.PIPE,
    )
    _, required_bytes, available_bytes = np.array(process.stdout.split(), int).reshape(2, 3).T
    assert (required_bytes <= available_bytes).all()


@requires_cuda
def test_search_runs_on_device_of_cuda_tensor(spy, monkeypatch):
    monkeypatch.setenv("COSTHETA_TRITON", "1")
    accelerators.install_triton_spy(monkeypatch, spy)
    rows = make_embeddings(5000)
    expected = ct.search(rows[:50], rows)
    assert not spy.scan_counts["triton"]
    for queries, corpus, device in [
        (to_tensor(rows[:50]), rows, None),
        (rows[:50], to_tensor(rows), None),
        (rows[:50], rows, "cuda"),
    ]:
        spy.scan_counts.clear()
        assert ct.search(queries, corpus, device=device) == expected
        assert spy.scan_counts["triton"]


@requires_cuda
@pytest.mark.parametrize("setting", ["0", "1"])
def test_index_supports_threads_on_separate_cuda_streams(monkeypatch, setting):
    monkeypatch.setenv("COSTHETA_TRITON", setting)
    rows = make_embeddings(50_000)
    index = ct.Index(rows, device="cuda")
    expected = [list(hits) for hits in ct.search(rows[:200], rows)]

    def search_on_new_stream(row_index):
        query_count = 1 + row_index % 11
        with torch.cuda.stream(torch.cuda.Stream()):
            queries = to_tensor(rows[row_index : row_index + query_count])
            return list(index.search(queries)[0])

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(search_on_new_stream, range(200))) == expected
