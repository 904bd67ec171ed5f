"""The released Python names, signatures and error classes.

The expectations are literals from the released docs. Programs depend on them, so add entries as the
API grows, but do not change or remove any.
"""

import functools
import importlib
import inspect

import pytest

import costheta as ct

COLLECTION_OPTIONS = (
    "on=None, id=None, kind=None, model=None, language='english', stem=None, stop_words=None, "
    "on_zero='raise'"
)
TERM_OPTIONS = "weighting='tfidf', ngrams=None, language='english', stem=None, stop_words=None"
SIGNATURES = {
    "angle": "a, b, *, degrees=False, axis=-1, on_zero='raise'",
    "calibrate": (
        "scores, labels, *, precision=None, false_match_rate=None, min_score=None, confidence=0.95"
    ),
    "Calibration.to_frame": "self",
    "cluster": (
        "table, *, on=None, k=None, seed=0, label_on=None, language='english', stop_words=None, "
        "model=None, kind=None, on_zero='raise', progress=None"
    ),
    "Collection": f"table, *, {COLLECTION_OPTIONS}, progress=None",
    "Collection.open": "path, *, model=None",
    "Collection.create": f"path, table, *, {COLLECTION_OPTIONS}, replace=False, progress=None",
    "Collection.save": "self, path, *, replace=False",
    "Collection.upsert": "self, table, *, progress=None",
    "Collection.delete": "self, ids, *, missing_ok=False",
    "Collection.compact": "self",
    "Collection.refresh": "self",
    "Collection.verify": "self",
    "Collection.info": "self",
    "Collection.to_frame": "self, *, vectors=True",
    "Collection.search": (
        "self, queries, *, k=10, min_score=None, where=None, meaning=None, typos=True, "
        "explain=False, progress=None"
    ),
    "Collection.similar": (
        "self, ids, *, k=10, min_score=None, where=None, meaning=None, explain=False, progress=None"
    ),
    "cosine": "a, b, *, axis=-1, on_zero='raise'",
    "dedupe": (
        "table, *, on=None, min_score=None, keep=None, kept_only=False, chain=False, block=None, "
        "same_numbers=False, against=None, against_on=None, model=None, kind=None, "
        "on_zero='raise', device=None, client=None, progress=None"
    ),
    "dot": "a, b, *, axis=-1",
    "euclidean": "a, b, *, axis=-1",
    "explain": f"a, b, *, {TERM_OPTIONS}, model=None, kind=None, on_zero='raise'",
    "FaceModel": (
        "detect, embed, landmarks=((38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), "
        "(41.5493, 92.3655), (70.7299, 92.2041)), side=112"
    ),
    "Files": "paths, column=None",
    "groups": (
        "vectors, *, min_score=0.9, chain=False, on_zero='raise', device=None, client=None, "
        "progress=None"
    ),
    "identify": (
        "gallery, probes, *, labels=None, on=None, false_match_rate=None, min_score=None, "
        "model=None, faces=False, on_zero='raise', encoding=None, progress=None"
    ),
    "Index": "corpus, *, copy=True, metric='cosine', on_zero='raise', device=None",
    "Index.search": (
        "self, queries, *, k=10, min_score=None, where=None, exclude=None, progress=None"
    ),
    "iter_pairs": (
        "a, b=None, *, min_score=0.9, exclude=None, on_zero='raise', device=None, progress=None"
    ),
    "limit_threads": "count",
    "locate": "template, scene, *, k=10, min_score=0.45, min_size=None, model=None, progress=None",
    "match": (
        "left, right, *, on=None, right_on=None, k=1, min_score=None, one_to_one=False, "
        "block=None, right_block=None, same_numbers=False, keep_unmatched=False, explain=False, "
        "model=None, kind=None, on_zero='raise', device=None, client=None, progress=None"
    ),
    "Matches.where": "self, keep",
    "Matches.to_arrays": "self, k=None, *, fill=None",
    "Matches.to_sparse": "self",
    "Matches.to_frame": "self",
    "matrix": "a, b=None, *, on_zero='raise'",
    "neighbors": (
        "vectors, *, k=10, min_score=None, exclude=None, on_zero='raise', device=None, "
        "client=None, progress=None"
    ),
    "norm": "a, *, axis=-1",
    "normalize": "a, *, axis=-1, on_zero='raise'",
    "pairs": (
        "a, b=None, *, min_score=0.9, exclude=None, on_zero='raise', device=None, client=None, "
        "progress=None"
    ),
    "project": "a, onto, *, axis=-1, on_zero='raise'",
    "Recommender": (
        "table, *, user=None, item=None, rating=None, time=None, scale=None, items=None, "
        "item_id=None, method='item', weighting='liking', neighbors=30, shrinkage=None, "
        "progress=None"
    ),
    "Recommender.open": "path",
    "Recommender.save": "self, path, *, replace=False",
    "Recommender.info": "self",
    "Recommender.recommend": (
        "self, users=None, k=10, *, where=None, explain=False, predict=False, popular=False, "
        "progress=None"
    ),
    "Recommender.for_items": "self, basket, k=10, *, where=None, explain=False",
    "Recommender.similar_items": "self, items=None, k=10, *, where=None, progress=None",
    "Recommender.similar_users": "self, users=None, k=10, *, progress=None",
    "Recommender.predict": "self, users, items",
    "Recommender.evaluate": "self, test=None, k=10, *, relevant='liked', seed=0, progress=None",
    "search": (
        "queries, corpus, *, k=10, min_score=None, where=None, exclude=None, metric='cosine', "
        "on_zero='raise', device=None, client=None, progress=None"
    ),
    "thread_count": "",
    "vectorize": f"texts, *, {TERM_OPTIONS}",
    "Vocabulary.encode": "self, texts",
    "Vocabulary.widen": "self, vectors",
    "write_pairs": (
        "folder, a, b=None, *, min_score=0.9, on_zero='raise', client=None, progress=None"
    ),
}
PLOT_SIGNATURES = {
    "vectors": "a, b=None, *, labels=None, ax=None, **options",
    "heat_map": "a, b=None, *, labels=None, b_labels=None, on_zero='raise', ax=None",
    "scores": "scores, *, min_score=None, ax=None",
}
TRANSFORMER_SIGNATURE = (
    "*, n_neighbors=None, radius=None, mode='distance', symmetric=False, on_zero='raise'"
)
ERROR_BASES = {
    "ZeroVectorError": ValueError,
    "DamagedError": ValueError,
    "TooLargeError": MemoryError,
}


def parse_signature(parameter_list):
    return inspect.signature(eval(f"lambda {parameter_list}: None"))


def describe_parameter(parameter):
    # repr distinguishes 0 from False, which compare equal.
    return parameter.name, parameter.kind.name, repr(parameter.default)


def find_incompatibilities(signature, released_parameter_list):
    """Return how `signature` differs from the released one, other than by optional additions."""
    released = parse_signature(released_parameter_list).parameters
    problems = []
    actual = [
        describe_parameter(parameter)
        for parameter in signature.parameters.values()
        if parameter.name in released
    ]
    expected = [describe_parameter(parameter) for parameter in released.values()]
    if actual != expected:
        problems.append(f"the released parameters are {actual}, not {expected}")
    positional_count = sum(
        parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in released.values()
    )
    for index, added in enumerate(signature.parameters.values()):
        if added.name in released:
            continue
        if index < positional_count:
            problems.append(f"{added.name} shifts the released positional parameters")
        is_variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        if added.default is added.empty and not is_variadic:
            problems.append(f"{added.name} is new and has no default")
    return problems


@pytest.mark.parametrize(
    ("parameter_list", "is_compatible"),
    [
        ("a, b=0, *, c=1, d=2", True),
        ("a, b=0, new=0, *, c=1, newer=0, d=2, **options", True),
        ("renamed, b=0, *, c=1, d=2", False),
        ("a, b=0, *, c=1", False),
        ("a, b=False, *, c=1, d=2", False),
        ("a, *, b=0, c=1, d=2", False),
        ("a, /, b=0, *, c=1, d=2", False),
        ("a, b=0, *, d=2, c=1", False),
        ("a, new=0, b=0, *, c=1, d=2", False),
        ("a, b=0, *, c=1, d=2, new", False),
    ],
)
def test_find_incompatibilities_allows_only_optional_additions(parameter_list, is_compatible):
    problems = find_incompatibilities(parse_signature(parameter_list), "a, b=0, *, c=1, d=2")
    assert (not problems) == is_compatible


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_is_compatible_with_release(name):
    function = functools.reduce(getattr, name.split("."), ct)
    assert not find_incompatibilities(inspect.signature(function), SIGNATURES[name])


@pytest.mark.parametrize("name", PLOT_SIGNATURES)
def test_plot_signature_is_compatible_with_release(name):
    function = getattr(importlib.import_module("costheta.plot"), name)
    assert not find_incompatibilities(inspect.signature(function), PLOT_SIGNATURES[name])


def test_neighbors_transformer_signature_is_compatible_with_release():
    pytest.importorskip("sklearn")
    from costheta.sklearn import NeighborsTransformer

    signature = inspect.signature(NeighborsTransformer)
    assert not find_incompatibilities(signature, TRANSFORMER_SIGNATURE)


def test_all_lists_every_released_name():
    released = {name.partition(".")[0] for name in SIGNATURES}
    assert released | {*ERROR_BASES, "Explanation", "Hits"} <= set(ct.__all__)


@pytest.mark.parametrize("name", ERROR_BASES)
def test_error_class_keeps_its_module_and_base(name):
    error_class = getattr(importlib.import_module("costheta.errors"), name)
    assert error_class is getattr(ct, name)
    assert issubclass(error_class, ERROR_BASES[name])
    # Tracebacks, and so users' doctests, show the qualified name.
    assert f"{error_class.__module__}.{error_class.__qualname__}" == f"costheta.errors.{name}"


def test_face_model_is_importable_from_encoders_faces():
    assert importlib.import_module("costheta.encoders.faces").FaceModel is ct.FaceModel


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_operators_module_registers_formula_operator_when_imported():
    torch = pytest.importorskip("torch")
    importlib.import_module("costheta.vectors.tensors.operators")
    assert torch.ops.costheta.formula.default.name() == "costheta::formula"
