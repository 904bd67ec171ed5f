"""Fixtures that force the engine's code paths, and record which ones ran."""

import os
from collections import Counter
from dataclasses import dataclass, field

import pytest

from costheta.engine import hits, join, planner, search, threaded_join, threads
from costheta.engine.screens import blas, int8
from costheta.kernels import direct, int8_tile
from tests.support import accelerators, sparse_screens

SCREEN_TYPES = [
    "none",
    "blas",
    "int8",
    "rotated int8",
    *accelerators.SCREEN_TYPES,
    *sparse_screens.SCREEN_TYPES,
]

_PARALLEL_COST = 1e9  # nanoseconds; high enough for a search to use every thread


# The hub's HTTP client raises OverflowError on connecting if its timeout exceeds 2**31 ms.
_MAX_HUB_TIMEOUT_SECONDS = 2_000_000


def pytest_configure():
    if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > _MAX_HUB_TIMEOUT_SECONDS:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_MAX_HUB_TIMEOUT_SECONDS)


def pytest_addoption(parser):
    parser.addoption(
        "--all-seeds", action="store_true", help="run every seed in Triton's interpreter"
    )


def pytest_collection_modifyitems(config, items):
    def is_too_slow(item):
        return hasattr(item, "callspec") and accelerators.is_too_slow(item.callspec.params)

    if not config.getoption("--all-seeds"):
        items[:] = [item for item in items if not is_too_slow(item)]


@pytest.fixture(scope="session", autouse=True)
def _isolate_embedding_cache(tmp_path_factory):
    """Keep tests from reading or writing the user's embedding cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COSTHETA_CACHE", str(tmp_path_factory.mktemp("embeddings")))
        yield


@dataclass
class EngineSpy:
    """Counts the scans of each screen type, and the exact scores outside the direct search."""

    screen_type: str = ""
    scan_counts: Counter = field(default_factory=Counter)
    scored_pair_count: int = 0


@pytest.fixture
def spy(monkeypatch):
    engine_spy = EngineSpy()

    def install_screen_spy(screen_class):
        def create_scanner(self, *arguments, original=screen_class.create_scanner):
            scanner = original(self, *arguments)
            is_rotated = self.name == "int8" and self.basis.rotation is not None

            def scan_blocks(*scan_arguments):
                engine_spy.scan_counts["rotated int8" if is_rotated else self.name] += 1
                return scanner(*scan_arguments)

            return scan_blocks

        monkeypatch.setattr(screen_class, "create_scanner", create_scanner)

    for screen_class in (blas.NoScreen, blas.BlasScreen, int8.Int8Screen):
        install_screen_spy(screen_class)

    def score_dense_pairs(*arguments, original=hits.score_dense_pairs):
        scores = original(*arguments)
        engine_spy.scored_pair_count += len(scores)
        return scores

    def search_top_k(*arguments, original=direct.search_top_k):
        hit_count = original(*arguments)
        needs_fallback = hit_count == direct.NEEDS_FALLBACK
        engine_spy.scan_counts["direct fallback" if needs_fallback else "direct"] += 1
        return hit_count

    monkeypatch.setattr(hits, "score_dense_pairs", score_dense_pairs)
    monkeypatch.setattr(direct, "search_top_k", search_top_k)
    return engine_spy


def _force_cpu_screen(screen_type, monkeypatch):
    is_direct = screen_type == "direct"
    join_screen_type = "blas" if is_direct else screen_type

    def choose_index_screen(row_count, dimension_count):
        return join_screen_type if row_count else "none"

    def choose_screen(workload, prepared_screen_type, corpus_row_count):
        if prepared_screen_type:
            return None, _PARALLEL_COST
        return choose_index_screen(workload.row_count, workload.dimension_count), _PARALLEL_COST

    def plan_direct_search(*_):
        return _PARALLEL_COST if is_direct else None

    monkeypatch.setattr(planner, "choose_index_screen", choose_index_screen)
    monkeypatch.setattr(planner, "choose_screen", choose_screen)
    monkeypatch.setattr(planner, "plan_direct_search", plan_direct_search)
    monkeypatch.setattr(int8, "_MIN_LEADING_ENERGY_FRACTION", -1.0)


@pytest.fixture
def force_screen(monkeypatch, spy):
    """Return a function that forces one screen type, or "direct" where possible.

    That function returns the spy.
    """

    def force_screen_type(screen_type):
        if "int8" in screen_type and not int8_tile.IS_AVAILABLE:
            pytest.skip("this CPU has no int8 instruction")
        spy.screen_type = screen_type
        if screen_type in accelerators.SCREEN_TYPES:
            accelerators.force_screen(screen_type, monkeypatch, spy)
        elif screen_type in sparse_screens.SCREEN_TYPES:
            sparse_screens.force_screen(screen_type, monkeypatch, spy)
        else:
            _force_cpu_screen(screen_type, monkeypatch)
        return spy

    return force_screen_type


@pytest.fixture(params=SCREEN_TYPES)
def screen(request, force_screen):
    return force_screen(request.param)


@pytest.fixture(params=[*SCREEN_TYPES, "direct"])
def search_screen(request, force_screen):
    return force_screen(request.param)


@pytest.fixture
def randomize_sizes(monkeypatch):
    """Return a function that draws block, batch and buffer sizes that small inputs exceed."""

    def draw_sizes(rng):
        for module, name, choices in [
            (threaded_join, "QUERY_BLOCK_SIZE", [1, 7, 50, 1024]),
            (threaded_join, "ROW_BLOCK_PAIRS", [64, 4096, 1 << 18]),
            (threaded_join, "FIRST_BATCH_PAIRS", [1, 1 << 20]),
            (threaded_join, "EXTRA_CANDIDATES_PER_QUERY", [1, 128]),
            (threaded_join, "MIN_CANDIDATE_LIMIT", [1, 4096]),
            (search, "SELF_JOIN_BLOCK_ROWS", [64, 128, 2048]),
            (join, "MAX_STREAMED_PAIRS", [200, 1 << 21]),
            (threaded_join, "BATCH_ROWS", [64, 192, 1024]),
            (threads, "MIN_NANOSECONDS_PER_THREAD", [100, 150_000]),
        ]:
            monkeypatch.setattr(module, name, int(rng.choice(choices)))
        accelerators.randomize_sizes(monkeypatch, rng.spawn(1)[0])
        sparse_screens.randomize_sizes(monkeypatch, rng.spawn(1)[0])
        monkeypatch.setenv("COSTHETA_THREADS", str(rng.choice([1, 2, 3, 5])))

    return draw_sizes
