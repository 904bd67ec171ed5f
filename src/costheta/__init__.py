"""Exact cosine similarity at the speed of approximate search."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from costheta.encoders.faces.pipeline import FaceModel
    from costheta.encoders.text.vocabulary import Vocabulary, vectorize
    from costheta.engine.matches import Hits, Matches
    from costheta.engine.threads import limit_threads, thread_count
    from costheta.errors import DamagedError, ParameterError, TooLargeError, ZeroVectorError
    from costheta.io.shards import Files
    from costheta.tasks.calibrate import Calibration, calibrate
    from costheta.tasks.cluster import cluster
    from costheta.tasks.collection.collection import Collection
    from costheta.tasks.dedupe import dedupe
    from costheta.tasks.explain import Explanation, explain
    from costheta.tasks.identify import identify
    from costheta.tasks.locate import locate
    from costheta.tasks.match import match
    from costheta.tasks.recommend.recommender import Recommender
    from costheta.tasks.records.plan import FieldPlan, LinkagePlan
    from costheta.vectors.formulas import (
        angle,
        cosine,
        dot,
        euclidean,
        matrix,
        norm,
        normalize,
        project,
    )
    from costheta.vectors.search import Index, groups, iter_pairs, neighbors, pairs, search
    from costheta.vectors.sharded import write_pairs

__version__ = "0.1.0"

__all__ = [
    "Calibration",
    "Collection",
    "DamagedError",
    "Explanation",
    "FaceModel",
    "FieldPlan",
    "Files",
    "Hits",
    "Index",
    "LinkagePlan",
    "Matches",
    "ParameterError",
    "Recommender",
    "TooLargeError",
    "Vocabulary",
    "ZeroVectorError",
    "angle",
    "calibrate",
    "cluster",
    "cosine",
    "dedupe",
    "dot",
    "euclidean",
    "explain",
    "groups",
    "identify",
    "iter_pairs",
    "limit_threads",
    "locate",
    "match",
    "matrix",
    "neighbors",
    "norm",
    "normalize",
    "pairs",
    "project",
    "search",
    "thread_count",
    "vectorize",
    "write_pairs",
]

# Names load on first use, so that `costheta --help` does not wait for Numba.
_EXPORTS_BY_MODULE = {
    "io.shards": "Files",
    "encoders.faces.pipeline": "FaceModel",
    "encoders.text.vocabulary": "Vocabulary vectorize",
    "engine.matches": "Hits Matches",
    "engine.threads": "limit_threads thread_count",
    "errors": "DamagedError ParameterError TooLargeError ZeroVectorError",
    "tasks.calibrate": "Calibration calibrate",
    "tasks.records.plan": "FieldPlan LinkagePlan",
    "tasks.collection.collection": "Collection",
    "tasks.dedupe": "dedupe",
    "tasks.explain": "Explanation explain",
    "tasks.identify": "identify",
    "tasks.locate": "locate",
    "tasks.match": "match",
    "tasks.recommend.recommender": "Recommender",
    "tasks.cluster": "cluster",
    "vectors.formulas": "angle cosine dot euclidean matrix norm normalize project",
    "vectors.search": "Index groups iter_pairs neighbors pairs search",
    "vectors.sharded": "write_pairs",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module(f"{__name__}.plot")
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
