"""The cost model that selects a screen. The choice affects speed, never the result.

Costs are rough estimates, in nanoseconds on one core.
"""

import functools
import math
from typing import Literal, NamedTuple

from costheta.engine.devices import Device
from costheta.engine.rows import Rows
from costheta.engine.screens import Screen, blas, int8
from costheta.kernels import int8_tile

ScreenType = Literal["none", "blas", "int8", "rotated int8", "torch"]

_SETUP_COST = 70_000  # the Python overhead of a `Join`
_BLAS_COST_PER_VALUE = 0.019
_CACHE_BYTES = 8_000_000
# A prepared screen is often faster than its estimate, and needs no additional memory.
_NEW_SCREEN_MIN_SPEEDUP = 1.4
_MAX_ROTATION_DIMENSION_COUNT = 2048


class Workload(NamedTuple):
    query_count: int
    row_count: int
    dimension_count: int
    k: int = 0
    pair_fraction: float = 1.0  # the fraction of pairs to screen: 0.5 for an upper triangle

    @property
    def pair_count(self) -> float:
        return self.query_count * self.row_count * self.pair_fraction

    @property
    def scoring_cost(self) -> float:
        return estimate_scoring_cost(self.dimension_count)

    def estimate_scan_cost(self, screen_type: ScreenType) -> float:
        """Return the cost of searching a corpus whose screen is already prepared."""
        if screen_type == "none":
            return self.pair_count * (self.scoring_cost + 8)
        candidate_count = self.query_count * min(1.3 * self.k, self.row_count)
        candidate_cost = candidate_count * (self.scoring_cost + 100)
        if screen_type == "blas":
            normalization_cost = (self.query_count + self.row_count) * 2 * self.scoring_cost
            tile_cost = self.pair_count * (0.3 + self.dimension_count * _BLAS_COST_PER_VALUE)
            return 40_000 + normalization_cost + tile_cost + candidate_cost

        if screen_type == "rotated int8":
            # Most rows are pruned after a third of the dimensions; the others need one more stage.
            scanned_dimensions = min(self.dimension_count, 48 + 0.4 * self.dimension_count)
        else:
            scanned_dimensions = 0.85 * self.dimension_count
        cost_per_value = _BLAS_COST_PER_VALUE / int8_tile.INSTRUCTION.speedup
        scanned_bytes = self.row_count * scanned_dimensions
        memory_cost = scanned_bytes * (0.015 if scanned_bytes < _CACHE_BYTES else 0.04)
        tile_cost = self.pair_count * (0.2 + scanned_dimensions * cost_per_value) + memory_cost
        encoding_cost = self.query_count * self._estimate_row_encoding_cost(screen_type)
        return 40_000 + encoding_cost + tile_cost + candidate_cost

    def estimate_total_cost(self, screen_type: ScreenType) -> float:
        """Return the cost of preparing the screen and searching with it."""
        if screen_type in ("none", "blas"):
            return self.estimate_scan_cost(screen_type)
        fitting_cost = 250_000.0
        if screen_type == "rotated int8":
            fitting_cost += 0.5 * self.dimension_count**3 + 2e6
        encoding_cost = self.row_count * self._estimate_row_encoding_cost(screen_type)
        return fitting_cost + encoding_cost + self.estimate_scan_cost(screen_type)

    def estimate_direct_cost(self) -> float:
        """Return the cost of `engine.direct`, which processes queries in blocks of four."""
        if self.query_count == 1:
            cost_per_row = 4 + 0.045 * self.dimension_count
        else:
            block_count = (self.query_count + 3) // 4
            cost_per_row = block_count * (10 + 0.1 * self.dimension_count)
        hit_count = self.query_count * min(self.k, self.row_count)
        return self.row_count * cost_per_row + hit_count * (self.scoring_cost + 30)

    def _estimate_row_encoding_cost(self, screen_type: ScreenType) -> float:
        cost = 4 * self.scoring_cost
        if screen_type == "rotated int8":
            cost += 1.2 * self.dimension_count**2 * _BLAS_COST_PER_VALUE
        return cost


def estimate_scoring_cost(dimension_count: int) -> float:
    """Return the cost of one exact score."""
    return 15 + 0.13 * dimension_count


def list_screen_types(row_count: int, dimension_count: int) -> list[ScreenType]:
    """Return the CPU screens that support a corpus of this shape, the fastest to scan last."""
    screen_types: list[ScreenType] = ["none"]
    if dimension_count <= blas.MAX_DIMENSION_COUNT:
        screen_types.append("blas")
    if int8_tile.IS_AVAILABLE and dimension_count <= int8.MAX_DIMENSION_COUNT and row_count:
        screen_types.append("int8")
        # With fewer rows, the rotation matrix would be a large fraction of an index's memory.
        has_enough_rows = row_count >= 32 * dimension_count
        if has_enough_rows and 48 <= dimension_count <= _MAX_ROTATION_DIMENSION_COUNT:
            screen_types.append("rotated int8")
    return screen_types


@functools.lru_cache(maxsize=64)
def choose_screen(
    workload: Workload, prepared_screen_type: ScreenType | None, corpus_row_count: int
) -> tuple[ScreenType | None, float]:
    """Return the type of screen to build, or `None` to use the prepared one, and the cost.

    A new screen covers the workload's rows. The prepared one covers all `corpus_row_count` rows.
    """
    screen_types = list_screen_types(workload.row_count, workload.dimension_count)
    screen_type = min(screen_types, key=workload.estimate_total_cost)
    new_cost = workload.estimate_total_cost(screen_type)
    prepared_cost = math.inf
    if prepared_screen_type:
        full_workload = workload._replace(row_count=corpus_row_count)
        prepared_cost = full_workload.estimate_scan_cost(prepared_screen_type)
    if prepared_cost <= _NEW_SCREEN_MIN_SPEEDUP * new_cost:
        return None, prepared_cost
    return screen_type, new_cost


@functools.lru_cache(maxsize=64)
def plan_direct_search(
    workload: Workload, prepared_screen_type: ScreenType | None, corpus_row_count: int
) -> float | None:
    """Return the cost of a direct search, or `None` if a `Join` is cheaper."""
    validation_cost = 0 if prepared_screen_type else corpus_row_count * workload.scoring_cost
    _, screen_cost = choose_screen(workload, prepared_screen_type, corpus_row_count)
    direct_cost = workload.estimate_direct_cost()
    return direct_cost if direct_cost < _SETUP_COST + validation_cost + screen_cost else None


def choose_index_screen(row_count: int, dimension_count: int) -> ScreenType:
    """Return the screen type with the fastest scan, regardless of its preparation cost."""
    return list_screen_types(row_count, dimension_count)[-1]


def create_screen(
    screen_type: ScreenType, corpus: Rows, scale: float, device: Device | None
) -> Screen:
    if screen_type == "torch":
        from costheta.engine.screens.torch_tiles import TorchScreen

        assert device is not None
        return TorchScreen(corpus, scale, device)
    if screen_type == "none":
        return blas.NoScreen()
    if screen_type == "blas":
        return blas.BlasScreen(corpus, scale)
    return int8.Int8Screen(corpus, scale, rotate=screen_type == "rotated int8")
