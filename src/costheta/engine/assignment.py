"""Maximum-weight bipartite matching with node capacities, by shortest augmenting paths."""

from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.assignment import (
    INFINITE_DISTANCE,
    NO_INDEX,
    AssignmentState,
    BipartiteGraph,
    ShortestPaths,
    assign_left_nodes,
)

# One kernel call scans about as many edges as the graph has, so that Ctrl-C is handled promptly.
_MIN_SCAN_LIMIT = 1 << 14
_CALLS_PER_GLOBAL_UPDATE = 6  # an update costs about as much as several calls


class Assignment(NamedTuple):
    """An optimal flow and its dual variables.

    An edge outside the graph can improve the solution only if its gain exceeds `profit + price`.
    """

    flow: Array  # (edge): how many times the edge is used
    profit: Array  # (left node)
    price: Array  # (right node)


def solve_assignment(
    left_nodes: Array, right_nodes: Array, gains: Array, supply: Array, capacity: Array
) -> Assignment:
    """Return the flow that maximizes the total gain.

    The edges are sorted by `left_nodes`, and `gains` are positive integers. Left node i can be used
    `supply[i]` times, and right node j `capacity[j]` times.
    """
    empty_assignment = Assignment(
        *(np.zeros(len(array), np.int64) for array in (gains, supply, capacity))
    )
    return reoptimize_assignment(left_nodes, right_nodes, gains, supply, capacity, empty_assignment)


def reoptimize_assignment(
    left_nodes: Array,
    right_nodes: Array,
    gains: Array,
    supply: Array,
    capacity: Array,
    previous: Assignment,
) -> Assignment:
    """Return a result of `solve_assignment`, starting from the optimum of a subgraph.

    `previous.flow` must be 0 for the edges that the subgraph lacks.
    """
    # A left node with an improving edge gets a feasible profit, and loses its flow.
    profit = previous.profit.copy()
    np.maximum.at(profit, left_nodes, gains - previous.price[right_nodes])
    flow = np.where((profit > previous.profit)[left_nodes], 0, previous.flow)
    assignment = Assignment(flow, profit, previous.price.copy())
    _assign_spare_supply(left_nodes, right_nodes, gains, supply, capacity, assignment)

    # A right node may now have spare capacity and a positive price: the transposed problem.
    if assignment.price[_compute_spare_units(capacity, right_nodes, flow) > 0].any():
        order = right_nodes.argsort(kind="stable")
        transposed = Assignment(flow[order], assignment.price, profit)
        _assign_spare_supply(
            right_nodes[order], left_nodes[order], gains[order], capacity, supply, transposed
        )
        flow[order] = transposed.flow
    return assignment


def _assign_spare_supply(
    left_nodes: Array,
    right_nodes: Array,
    gains: Array,
    supply: Array,
    capacity: Array,
    assignment: Assignment,
) -> None:
    """Update `assignment` in place, until each left node has no spare supply or has profit 0."""
    left_count, right_count = len(supply), len(capacity)
    flow, profit, price = assignment
    edge_offsets = left_nodes.searchsorted(np.arange(left_count + 1))
    graph = BipartiteGraph(edge_offsets, left_nodes, right_nodes, gains)
    state = AssignmentState(
        flow,
        _compute_spare_units(supply, left_nodes, flow) * (profit > 0),
        _compute_spare_units(capacity, right_nodes, flow),
        profit,
        price,
        *_link_used_edges(right_nodes, flow, right_count),
    )
    node_arrays = [np.full(count, INFINITE_DISTANCE) for count in (left_count, right_count) * 3]
    heap = np.empty((len(gains) + 1, 2), np.int64)
    paths = ShortestPaths._make([*node_arrays, heap])
    scan_limit = max(len(gains) + left_count + right_count, _MIN_SCAN_LIMIT)
    source, call_count = 0, 0
    while (source := assign_left_nodes(graph, state, paths, source, scan_limit)) < left_count:
        call_count += 1
        if call_count % _CALLS_PER_GLOBAL_UPDATE == 0:
            _update_duals_globally(graph, state)


def _compute_spare_units(units: Array, edge_nodes: Array, flow: Array) -> Array:
    """Return each node's `units` minus the flow on its edges."""
    spare_units = units.copy()
    np.subtract.at(spare_units, edge_nodes, flow)
    return spare_units


def _link_used_edges(right_nodes: Array, flow: Array, right_count: int) -> tuple[Array, Array]:
    """Return `first_used_edge` and `next_used_edge` of an `AssignmentState` with `flow`."""
    used_edges = np.flatnonzero(flow)
    used_edges = used_edges[right_nodes[used_edges].argsort(kind="stable")]
    nodes, offsets = np.unique(right_nodes[used_edges], return_index=True)
    first_used_edge = np.full(right_count, NO_INDEX)
    first_used_edge[nodes] = used_edges[offsets]
    next_used_edge = np.arange(len(flow))
    next_used_edge[used_edges[:-1]] = used_edges[1:]
    next_used_edge[used_edges[offsets - 1]] = NO_INDEX
    return first_used_edge, next_used_edge


def _update_duals_globally(graph: BipartiteGraph, state: AssignmentState) -> None:
    """Shift each dual variable by its node's distance to the nearest end of an augmenting path.

    After this global update every node has a path of reduced cost 0, which a search follows
    directly. Distances are at most the maximum gain, so they are exact in float64.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import dijkstra

    _, left_nodes, right_nodes, gains = graph
    left_count = len(state.profit)
    sink = left_count + len(state.price)
    used_edges, spare_nodes = np.flatnonzero(state.flow), np.flatnonzero(state.capacity)
    reduced_costs = state.profit[left_nodes] + state.price[right_nodes] - gains
    # The arcs of the residual graph, as (tail, head, cost). Right nodes follow left nodes.
    arc_groups: list[tuple[Array | int, ...]] = [
        (left_nodes, left_count + right_nodes, reduced_costs),
        (left_count + right_nodes[used_edges], left_nodes[used_edges], 0),
        (np.arange(left_count), sink, state.profit),
        (left_count + spare_nodes, sink, 0),
    ]
    tails, heads, costs = np.hstack([np.broadcast_arrays(*arcs) for arcs in arc_groups])
    # SciPy sums parallel arcs if it has to convert the format or the dtype.
    order = heads.argsort()
    offsets = heads[order].searchsorted(np.arange(sink + 2))
    csr_arrays = costs[order].astype(np.float64), tails[order], offsets
    reversed_graph = sparse.csr_array(csr_arrays, shape=(sink + 1, sink + 1))
    distances = dijkstra(reversed_graph, indices=sink).astype(np.int64)
    state.profit[:] -= distances[:left_count]
    state.price[:] += distances[left_count:sink]
