"""The formulas as losses: gradients, autocast, `torch.compile` and `torch.func`."""

# The fixture is imported because conftest.py must load without torch.
# ruff: noqa: F811

import functools
import math
import tracemalloc

import numpy as np
import pytest

import costheta as ct

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from costheta.vectors.tensors import operators  # noqa: E402
from tests.support.tensor_backends import backend, set_block_size, to_numpy  # noqa: E402, F401

# torch's compiler and `torch.func` call deprecated parts of torch.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def to_unit(a):
    return a / a.norm(dim=-1, keepdim=True)


def compute_cosine(a, b):
    return (to_unit(a) * to_unit(b)).sum(-1)


# Each formula as a function of two inputs, and its textbook version for torch to differentiate.
FORMULAS = {
    "cosine": (ct.cosine, compute_cosine),
    "dot": (ct.dot, lambda a, b: (a * b).sum(-1)),
    "angle": (ct.angle, lambda a, b: compute_cosine(a, b).acos()),
    "euclidean": (ct.euclidean, lambda a, b: (a - b).norm(dim=-1)),
    "project": (ct.project, lambda a, b: (a * to_unit(b)).sum(-1, keepdim=True) * to_unit(b)),
    "norm": (lambda a, b: ct.norm(a), lambda a, b: a.norm(dim=-1)),
    "normalize": (lambda a, b, **options: ct.normalize(a, **options), lambda a, b: to_unit(a)),
    "matrix": (ct.matrix, lambda a, b: to_unit(a) @ to_unit(b).T),
    "self_matrix": (
        lambda a, b, **options: ct.matrix(a, **options),
        lambda a, b: to_unit(a) @ to_unit(a).T,
    ),
}
MATRIX_NAMES = ["matrix", "self_matrix"]
NAMES_WITH_ON_ZERO = ["cosine", "angle", "project", "normalize", *MATRIX_NAMES]


def make_inputs(backend, shapes=((4, 5), (4, 5)), dtype="float64", scale=1):
    rng = np.random.default_rng(0)
    return [
        backend.make_tensor(scale * rng.standard_normal(shape), dtype, requires_grad=True)
        for shape in shapes
    ]


def compute_gradients(formula, a, b):
    """Return both gradients of a fixed, non-uniform weighted sum of the results, as one array."""
    result = formula(a, b)
    weights = torch.arange(1, result.numel() + 1, device=result.device).sin().view(result.shape)
    gradients = torch.autograd.grad((result * weights).sum(), (a, b), materialize_grads=True)
    assert (gradients[0].dtype, gradients[1].dtype) == (a.dtype, b.dtype)
    return np.concatenate([to_numpy(gradient).ravel() for gradient in gradients])


def to_float64_leaves(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_passes_gradcheck_and_gradgradcheck(backend, name):
    formula, _ = FORMULAS[name]
    if name in MATRIX_NAMES:
        shape_pairs = [((3, 4), (2, 4))]
    else:
        shape_pairs = [((4,), (4,)), ((2, 1, 4), (3, 4))]
    for shapes in shape_pairs:
        inputs = make_inputs(backend, shapes)
        assert torch.autograd.gradcheck(formula, inputs, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(formula, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("block_size", [40, 1 << 18])
def test_gradients_match_reference_in_low_precision(backend, monkeypatch, dtype, block_size):
    set_block_size(monkeypatch, block_size)
    for name, (formula, reference) in FORMULAS.items():
        shape_pairs = [((6, 19), (6, 19))]
        if name not in MATRIX_NAMES:
            shape_pairs += [((6, 19), (19,)), ((3, 1, 19), (1, 4, 19))]
        for shapes in shape_pairs:
            a, b = make_inputs(backend, shapes, dtype)
            actual = compute_gradients(formula, a, b)
            expected = compute_gradients(reference, *to_float64_leaves(a, b))
            tolerance = max(torch.finfo(a.dtype).eps, 1e-6) * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_gradients_match_reference_with_one_input_detached(backend):
    def detach_left(function):
        return lambda a, b: function(a.detach(), b)

    def detach_right(function):
        return lambda a, b: function(a, b.detach())

    a, b = make_inputs(backend, dtype="float32")
    for name in ("cosine", "dot", "angle", "euclidean", "project", "matrix"):
        formula, reference = FORMULAS[name]
        for detach_input in (detach_left, detach_right):
            actual = compute_gradients(detach_input(formula), a, b)
            expected = compute_gradients(detach_input(reference), a, b)
            np.testing.assert_allclose(actual, expected, atol=2e-6)


def test_gradients_are_zero_for_empty_batch(backend):
    for name, (formula, _) in FORMULAS.items():
        b_shape = (3, 5) if name in MATRIX_NAMES else (1, 5)
        a, b = make_inputs(backend, ((0, 5), b_shape), "float32")
        assert not compute_gradients(formula, a, b).any()


def test_gradients_match_reference_with_multiple_threads(monkeypatch):
    monkeypatch.setattr("costheta.engine.threads.MIN_NANOSECONDS_PER_THREAD", 100)
    monkeypatch.setattr("costheta.validation.stacks._MAX_FAST_PATH_VALUES", 0)
    generator = torch.Generator().manual_seed(0)
    for shapes in (((300, 33), (300, 33)), ((300, 33), (33,)), ((33,), (300, 33))):
        a, b = to_float64_leaves(*(torch.randn(shape, generator=generator) for shape in shapes))
        for name, (formula, reference) in FORMULAS.items():
            if name in MATRIX_NAMES:
                continue
            with ct.limit_threads(3):
                actual = compute_gradients(formula, a, b)
            np.testing.assert_allclose(actual, compute_gradients(reference, a, b), atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float32", 2.0**-100), ("float32", 2.0**100), ("float64", 2.0**-900), ("float64", 2.0**900)],
)
def test_gradients_are_accurate_at_extreme_magnitudes(backend, dtype, scale):
    for name, (formula, reference) in FORMULAS.items():
        homogeneity_degree = {"dot": 1, "euclidean": 0, "project": 0, "norm": 0}.get(name, -1)
        unscaled_inputs = to_float64_leaves(*make_inputs(backend, dtype=dtype))
        expected = compute_gradients(reference, *unscaled_inputs)
        actual = compute_gradients(formula, *make_inputs(backend, dtype=dtype, scale=scale))
        np.testing.assert_allclose(actual / scale**homogeneity_degree, expected, atol=3e-6)


@pytest.mark.parametrize("factor", [1, 3, -1, -0.7])
def test_gradients_are_finite_for_parallel_vectors(backend, factor):
    a, _ = make_inputs(backend, dtype="float32")
    b = (factor * a).detach().requires_grad_()
    for formula, _ in FORMULAS.values():
        assert np.abs(compute_gradients(formula, a, b)).max() < 20
    np.testing.assert_allclose(compute_gradients(ct.cosine, a, b), 0, atol=1e-6)
    if factor == 1:
        assert not compute_gradients(ct.angle, a, b).any()
        assert not compute_gradients(ct.euclidean, a, b).any()


def test_angle_gradient_is_accurate_for_nearly_parallel_vectors(backend):
    a = backend.make_tensor([2, 0], "float32", requires_grad=True)
    b = backend.make_tensor([1, 1e-30], "float32", requires_grad=True)
    ct.angle(a, b).backward()
    np.testing.assert_allclose([a.grad.tolist(), b.grad.tolist()], [[0, -0.5], [0, 1]], atol=1e-6)


@pytest.mark.parametrize("on_zero", ["zero", "skip"])
@pytest.mark.parametrize("name", NAMES_WITH_ON_ZERO)
def test_zero_vector_contributes_no_gradient(backend, name, on_zero):
    formula, reference = FORMULAS[name]
    a, b = make_inputs(backend, dtype="float32")
    with torch.no_grad():
        a[0] = b[0] = 0
    reference_loss = (reference(a[1:], b[1:]) ** 3).sum()
    expected = torch.autograd.grad(reference_loss, (a, b), materialize_grads=True)
    for create_graph in (False, True):
        loss = (formula(a, b, on_zero=on_zero) ** 3).nansum()
        actual = torch.autograd.grad(
            loss, (a, b), create_graph=create_graph, materialize_grads=True
        )
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_gradients_survive_in_place_update_of_result(backend):
    a, b = make_inputs(backend, dtype="float32")
    for formula, reference in FORMULAS.values():
        actual = compute_gradients(lambda a, b, formula=formula: formula(a, b).mul_(2), a, b)
        np.testing.assert_allclose(actual, 2 * compute_gradients(reference, a, b), atol=1e-5)


def test_angle_gradient_scales_with_degrees(backend):
    a, b = make_inputs(backend, dtype="float32")
    actual = compute_gradients(functools.partial(ct.angle, degrees=True), a, b)
    expected = compute_gradients(ct.angle, a, b)
    np.testing.assert_allclose(actual * math.pi / 180, expected, atol=1e-6)


class AllocationTracker(TorchDispatchMode):
    """Records the largest storage among the results of torch operations."""

    max_bytes = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.max_bytes = max(self.max_bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("name", ["cosine", "dot", "angle", "euclidean"])
def test_formula_does_not_materialize_broadcast(backend, monkeypatch, name):
    set_block_size(monkeypatch, 1 << 16)
    formula, _ = FORMULAS[name]
    a, b = make_inputs(backend, ((60, 1, 500), (1, 60, 500)), "float32")
    formula(a, b).sum().backward()  # excludes compilation from the trace
    tracemalloc.start()
    try:
        formula(a, b).sum().backward()
        _, numpy_peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # A registered operator is opaque to the tracker, so its implementation is called directly.
    with torch.no_grad(), AllocationTracker() as tracker:
        scores = operators._compute_values(name, [a, b], "raise", torch.float32)
        operators._compute_gradients(name, [a, b], scores, [True, True])
    broadcast_bytes = 60 * 60 * 500 * 4
    assert tracker.max_bytes
    assert max(tracker.max_bytes, numpy_peak_bytes) < 0.15 * broadcast_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_match_reference_under_autocast(backend, dtype):
    weights, rows = make_inputs(backend, ((5, 5), (4, 5)), "float32")
    for formula, reference in FORMULAS.values():
        with torch.autocast(backend.device.type, dtype):
            activations = rows @ weights
            assert activations.dtype == dtype
            assert formula(activations, rows).dtype == torch.float32
            actual = compute_gradients(formula, activations.detach().requires_grad_(), rows)
        expected = compute_gradients(reference, *to_float64_leaves(activations, rows))
        np.testing.assert_allclose(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


def apply_all_formulas(a, b):
    results = [formula(a, b) for formula, _ in FORMULAS.values()]
    results += [ct.cosine(a, [1, 2, 3, 4, 5.5]), ct.normalize(a, axis=0), ct.cosine(a[0], b[0])]
    results += [ct.angle(a[:, None], b, degrees=True) / 90]
    return torch.cat([result.flatten() for result in results])


def test_compiled_formulas_match_eager_mode(backend):
    if backend.name in ("scaled", "no_float64"):
        pytest.skip("the graph is the same for every backend")
    torch.compiler.reset()
    compiler = "inductor" if backend.name == "cuda" else "aot_eager"  # CPU inductor requires C++
    compiled = torch.compile(apply_all_formulas, fullgraph=True, dynamic=True, backend=compiler)
    for row_count in (4, 7):
        a, b = make_inputs(backend, ((row_count, 5), (row_count, 5)), "float32")
        torch.testing.assert_close(compiled(a, b), apply_all_formulas(a, b))
        actual = compute_gradients(compiled, a, b)
        np.testing.assert_allclose(actual, compute_gradients(apply_all_formulas, a, b), atol=1e-5)
    for value, message in ((0, "a row 2 is all zeros"), (math.nan, "a row 2 has a NaN")):
        with torch.no_grad():
            a[2] = value
        with pytest.raises(ValueError, match=message):
            compiled(a, b)


@pytest.mark.parametrize("name", ["cosine", "euclidean", "project", "normalize", "matrix"])
def test_operators_pass_opcheck(backend, name):
    a, b = (rows.detach().T.requires_grad_() for rows in make_inputs(backend, dtype="bfloat16"))
    inputs = [a] if name == "normalize" else [a, b]
    checks = "test_schema", "test_faketensor"
    arguments = name, inputs, "raise", torch.float32
    torch.library.opcheck(torch.ops.costheta.formula, arguments, test_utils=checks)
    with torch.no_grad():
        grad = torch.ops.costheta.formula(*arguments)
        arguments = name, inputs, grad, [True] * len(inputs)
        torch.library.opcheck(torch.ops.costheta.gradients, arguments, test_utils=checks)


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_supports_vmap_grad_and_jacrev(backend, name):
    a, b = (tensor.detach() for tensor in make_inputs(backend, ((4, 3, 5), (4, 5)), "float32"))

    def apply_transforms(function):
        def compute_sample_gradient(a, b):
            return torch.func.grad(lambda a: function(a, b).sin().sum())(a)

        return (
            torch.func.vmap(function, (1, None))(a, b),
            torch.func.vmap(compute_sample_gradient, (1, None))(a, b),
            torch.func.jacrev(function)(a[:, 0], b),
        )

    actual, expected = map(apply_transforms, FORMULAS[name])
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_exported_and_traced_models_evaluate_new_inputs():
    class CosineModule(torch.nn.Module):
        def forward(self, a, b):
            return ct.cosine(a, b)

    example_inputs, new_inputs = map(tuple, torch.arange(48.0).sin().view(2, 2, 4, 3))
    exported_model = torch.export.export(CosineModule(), example_inputs).module()
    traced_model = make_fx(CosineModule())(*example_inputs)
    for model in (exported_model, traced_model):
        torch.testing.assert_close(model(*new_inputs), compute_cosine(*new_inputs))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`:FutureWarning")  # called by `make_dual`
def test_cosine_raises_in_forward_mode():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3))
        with pytest.raises(NotImplementedError, match="jvp"):
            ct.cosine(dual, torch.arange(3.0))
