"""The Triton screen never drops a pair whose score reaches the threshold."""

import numpy as np
import pytest

from costheta.engine.devices import Device
from costheta.engine.join import Corpus
from costheta.validation.checks import validate_rows
from tests.support import accelerators, oracle, samples
from tests.support.quantization import make_worst_case_quantization_rows

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from costheta.engine.gpu.scan import GpuPairFilter, GpuScan  # noqa: E402
from costheta.engine.gpu.shard import GpuShard, encode_tiles, measure_device_rows  # noqa: E402
from costheta.kernels.gpu.rows import ERROR  # noqa: E402

DIMENSION_COUNTS = [1, 5, 64, 100, 531]
ANISOTROPIC_DISTRIBUTIONS = samples.make_dominant_dimension_rows, samples.make_shared_direction_rows


@pytest.fixture(autouse=True)
def _force_triton_screen(force_screen):
    force_screen("triton")


class GpuScreenHarness:
    """Runs the Triton screen in isolation. Scores are in the screen's own scale."""

    def __init__(self, queries, corpus, code_dtype, metric="cosine"):
        device = Device(accelerators.get_torch_device(), has_triton=True)
        query_tensor = torch.from_numpy(queries).to(device.torch_device)
        corpus_tensor = torch.from_numpy(corpus).to(device.torch_device)
        corpus_rows = validate_rows(corpus_tensor, "rows", "zero", False)
        shard = GpuShard(Corpus(corpus_rows, metric == "dot"), range(len(corpus)), device)
        shard.codes = encode_tiles(shard.rows, getattr(torch, code_dtype), shard.scale)
        query_rows = measure_device_rows(query_tensor)[0]
        tile_range, valid_bits = range(shard.tile_count), shard.get_valid_bits(None)
        self.shard = shard
        self.scan = GpuScan(
            query_rows, 0, shard, tile_range, valid_bits, GpuPairFilter(), k=None, min_score=0.0
        )
        self.exact_scores = oracle.compute_scores(queries, corpus, metric, "zero")
        if metric == "dot":
            self.exact_scores /= np.linalg.norm(queries.astype(float), axis=1)[:, None].clip(1e-99)
            self.exact_scores /= shard.scale

    def compute_candidate_mask(self, thresholds):
        word_counter, pair_counter = self.scan.create_counters(2)
        self.scan._thresholds.copy_(torch.from_numpy(thresholds))
        self.scan._screen_tiles(range(self.shard.tile_count), word_counter)
        self.scan._expand_candidates(word_counter, pair_counter)
        keys = self.scan._keys[1, : pair_counter[0]].cpu().numpy()
        candidate_mask = np.zeros(self.exact_scores.shape, bool)
        candidate_mask[keys >> 32, keys & 0xFFFFFFFF] = True
        return candidate_mask

    def check_candidates(self):
        """Check that no hit is dropped. Return the fraction dropped at the highest thresholds."""
        for rank in (self.exact_scores.shape[1] // 2, -10, -1):
            thresholds = np.sort(self.exact_scores, axis=1)[:, rank]
            candidate_mask = self.compute_candidate_mask(thresholds)
            oracle.check_bound(candidate_mask[self.exact_scores >= thresholds[:, None]])
        return 1 - candidate_mask.mean()


@pytest.mark.parametrize("code_dtype", ["int8", "float16"])
@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize("make_rows", samples.DISTRIBUTIONS)
def test_screen_tiles_keeps_every_pair_that_reaches_threshold(code_dtype, metric, make_rows):
    dimension_counts = DIMENSION_COUNTS
    if accelerators.is_interpreted():  # the interpreter is slow, so each case runs one size
        case_index = samples.DISTRIBUTIONS.index(make_rows)
        case_index += (code_dtype == "int8") + 2 * (metric == "dot")
        dimension_counts = [DIMENSION_COUNTS[case_index % len(DIMENSION_COUNTS)]]
    for dimension_count in dimension_counts:
        rng = np.random.default_rng(dimension_count)
        corpus = make_rows(rng, 200, dimension_count).astype(np.float32)
        corpus[7] = 0
        new_queries = make_rows(rng, 44, dimension_count)
        queries = np.concatenate([corpus[:30], -corpus[:5], new_queries], dtype=np.float32)
        dropped_fraction = GpuScreenHarness(queries, corpus, code_dtype, metric).check_candidates()
        if dimension_count >= 64 and make_rows not in ANISOTROPIC_DISTRIBUTIONS:
            assert dropped_fraction > 0.25


@pytest.mark.parametrize("operand", ["queries", "corpus"])
def test_screen_tiles_drops_hits_when_error_bound_is_reduced(operand):
    rows = make_worst_case_quantization_rows(128, max_code=127)[:32]
    harness = GpuScreenHarness(rows, rows, "int8")
    harness.check_candidates()
    codes = harness.scan._codes if operand == "queries" else harness.shard.codes
    codes.bounds[:, ERROR.value] *= 0.9
    with pytest.raises(oracle.OracleMismatchError):
        harness.check_candidates()


@pytest.mark.parametrize("dimension_count", [128, 4096, 65_536])
def test_screen_tiles_margin_covers_tensor_core_truncation(dimension_count):
    """With exact, positive codes, the only errors are in the sums, and all have the same sign."""
    if dimension_count > 4096 and accelerators.is_interpreted():
        pytest.skip("too many dimensions for the Triton interpreter")
    rows = np.random.default_rng(1).integers(900, 1024, (20, dimension_count)).astype(np.float32)
    rows[1:] = np.random.default_rng(2).permuted(np.tile(rows[0], (19, 1)), axis=1)
    rows[rows == rows.max()] = 1024
    GpuScreenHarness(rows, rows, "float16").check_candidates()
    GpuScreenHarness(rows, rows, "int8").check_candidates()
