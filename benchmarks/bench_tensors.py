"""Tensor formulas compared with torch, and `NeighborsTransformer` with scikit-learn."""

from functools import partial

import numpy as np
import vector_corpora
from agreement import FLOAT32_TOLERANCE
from harness import Comparison, format_shape

import costheta as ct

try:
    import torch
    from torch.nn import functional
except ImportError:
    torch = None


def _find_tensor_mismatch(tensors, peer_tensors):
    """Torch computes in the input dtype, so the tolerance follows that dtype's epsilon."""
    for actual, expected in zip(tensors, peer_tensors, strict=True):
        relative_tolerance = max(FLOAT32_TOLERANCE, 4 * torch.finfo(expected.dtype).eps)
        max_error = (actual - expected).abs().max().item()
        if not max_error <= relative_tolerance * expected.abs().max().item():  # true for NaN
            return f"values differ by up to {max_error:.2g}"
    return None


def _create_run(formula, inputs, with_backward):
    """Return a run that returns `[formula(*inputs)]`, or with `with_backward` its gradients."""
    if with_backward:
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        output = formula(*inputs)
        pattern = torch.arange(output.numel(), device=output.device) % 7 / 4 - 1
        output_gradient = pattern.to(output.dtype).view(output.shape)

    def run_formula():
        results = [formula(*inputs)]
        if with_backward:
            results = torch.autograd.grad(results[0], inputs, output_gradient)
        if inputs[0].is_cuda:
            torch.cuda.synchronize()
        return results

    return run_formula


def _iter_pass_comparisons(name, formula, peer_formula, inputs):
    """Yield the comparison of the forward pass, then that of both passes."""
    name = f"{inputs[0].device.type.upper()} tensors: {name}"
    for with_backward in (False, True):
        yield Comparison(
            f"{name}, with backward" if with_backward else name,
            _create_run(formula, inputs, with_backward),
            {"torch": _create_run(peer_formula, inputs, with_backward)},
            _find_tensor_mismatch,
        )


def _compute_torch_cosine(left, right):
    return functional.cosine_similarity(left, right, dim=-1)


def _compute_torch_matrix(left, right):
    return functional.normalize(left) @ functional.normalize(right).T


def _compute_torch_projection(vectors, onto):
    return (torch.linalg.vecdot(vectors, onto) / torch.linalg.vecdot(onto, onto))[..., None] * onto


# Name in costheta: the equivalent in torch. Lambdas defer the lookup, since `torch` may be None.
BINARY_FORMULAS = {
    "dot": lambda left, right: torch.linalg.vecdot(left, right),
    "euclidean": lambda left, right: torch.linalg.vector_norm(left - right, dim=-1),
    "angle": lambda left, right: _compute_torch_cosine(left, right).acos(),
    "project": _compute_torch_projection,
}
UNARY_FORMULAS = {
    "norm": lambda rows: torch.linalg.vector_norm(rows, dim=-1),
    "normalize": lambda rows: functional.normalize(rows),
}


def _iter_device_comparisons(rows):
    def select_operands(row_count):
        row_count = min(row_count, len(rows) // 2)
        return [rows[:row_count], rows[-row_count:]]

    def iter_cosine_comparisons(name, inputs):
        return _iter_pass_comparisons(f"`cosine` {name}", ct.cosine, _compute_torch_cosine, inputs)

    for operands in map(select_operands, (50_000, 4096, 256)):
        shape = format_shape(operands[0])
        yield from iter_cosine_comparisons(f"row by row, {shape}", operands)
        for formulas, inputs in ((BINARY_FORMULAS, operands), (UNARY_FORMULAS, operands[:1])):
            for name, peer_formula in formulas.items():
                yield from _iter_pass_comparisons(
                    f"`{name}`, {shape}", getattr(ct, name), peer_formula, inputs
                )
    for dtype_name in ("float16", "bfloat16"):
        operands = [tensor.to(getattr(torch, dtype_name)) for tensor in select_operands(50_000)]
        name = f"row by row, {format_shape(operands[0])}, {dtype_name}"
        yield from iter_cosine_comparisons(name, operands)
    yield from iter_cosine_comparisons("of one pair", [rows[0], rows[-1]])
    left, right = select_operands(256)
    name = f"broadcast, {len(left)} x {format_shape(right)}"
    yield from iter_cosine_comparisons(name, [left[:, None], right])
    for operands in map(select_operands, (4000, 256)):
        name = f"`matrix(a, b)`, {format_shape(operands[0])}"
        yield from _iter_pass_comparisons(name, ct.matrix, _compute_torch_matrix, operands)


def iter_tensor_comparisons(embeddings):
    if torch is None:
        return
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for device in devices:
        yield from _iter_device_comparisons(torch.from_numpy(embeddings).to(device))


def _find_graph_mismatch(graph, peer_graph, radius):
    """Compare sorted distances. An edge that is in only one graph must be at `radius`."""
    edge_count = max(len(graph.data), len(peer_graph.data))
    distances, peer_distances = (
        np.pad(np.sort(data), (0, edge_count - len(data)), constant_values=radius)
        for data in (graph.data, peer_graph.data)
    )
    max_error = np.abs(distances - peer_distances).max()
    return None if max_error <= FLOAT32_TOLERANCE else f"distances differ by up to {max_error:.2g}"


def _create_euclidean_run(peer_class, parameter_name, value, unit_vectors):
    """Use scikit-learn's fastest metric. For unit vectors, euclidean^2 = 2 * cosine distance."""
    euclidean_value = (2 * value) ** 0.5 if parameter_name == "radius" else value
    transformer = peer_class(algorithm="brute", **{parameter_name: euclidean_value})

    def build_graph():
        graph = transformer.fit_transform(unit_vectors)
        graph.data = graph.data**2 / 2
        return graph

    return build_graph


def iter_transformer_comparisons(embeddings):
    from sklearn.neighbors import KNeighborsTransformer, RadiusNeighborsTransformer

    from costheta.sklearn import NeighborsTransformer

    for row_count in (20_000, 500):
        rows = vector_corpora.sample_rows(embeddings, row_count)
        unit_vectors = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        for peer_class, parameter_name, value in (
            (KNeighborsTransformer, "n_neighbors", 15),
            (RadiusNeighborsTransformer, "radius", 0.3),
        ):
            options = {parameter_name: value}
            peer_runs = {
                "scikit-learn": partial(peer_class(metric="cosine", **options).fit_transform, rows),
                "scikit-learn, Euclidean on unit vectors": _create_euclidean_run(
                    peer_class, parameter_name, value, unit_vectors
                ),
            }
            yield Comparison(
                f"`NeighborsTransformer({parameter_name}={value})`, {format_shape(rows)}",
                partial(NeighborsTransformer(**options).fit_transform, rows),
                peer_runs,
                partial(_find_graph_mismatch, radius=value),
            )
