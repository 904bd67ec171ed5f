"""Maximum-weight bipartite matching with node capacities, by successive shortest paths.

The dual variables are each left node's `profit` and each right node's `price`. The invariants are
the complementary slackness conditions, which prove the result optimal:

- profit >= 0, price >= 0, and profit + price >= gain on every edge;
- profit + price == gain on every edge with flow;
- price == 0 if a right node has spare capacity, and profit == 0 if a left node is unmatched.
"""

from typing import NamedTuple

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel, noinline

NO_INDEX = -1
INFINITE_DISTANCE = 1 << 62


class BipartiteGraph(NamedTuple):
    """An edge list, sorted by left node."""

    edge_offsets: Array  # (left + 1): the first edge of each left node
    left_nodes: Array  # (edge)
    right_nodes: Array  # (edge)
    gains: Array  # (edge): integers, so that sums are exact


class AssignmentState(NamedTuple):
    """The primal and dual solutions."""

    flow: Array  # (edge): the number of matched pairs on the edge
    supply: Array  # (left): the units that remain to be assigned
    capacity: Array  # (right): the remaining capacity
    profit: Array  # (left)
    price: Array  # (right)
    # For each right node, a linked list of the edges that have ever carried flow.
    first_used_edge: Array  # (right)
    next_used_edge: Array  # (edge): the edge's own index if it is in no list


class ShortestPaths(NamedTuple):
    """Scratch memory for Dijkstra's algorithm. Between searches, every distance is infinite."""

    left_distance: Array
    right_distance: Array
    left_parent_edge: Array  # the edge by which the search reached the node
    right_parent_edge: Array
    visited_left: Array  # node indices
    visited_right: Array
    heap: Array  # (edge, 2): a min-heap of (distance, right node)


@inline
def _push_heap(heap: Array, size: int, distance: int, node: int) -> None:
    index = size
    while index and heap[(index - 1) // 2, 0] > distance:
        heap[index, 0], heap[index, 1] = heap[(index - 1) // 2, 0], heap[(index - 1) // 2, 1]
        index = (index - 1) // 2
    heap[index, 0], heap[index, 1] = distance, node


@inline
def _pop_heap(heap: Array, new_size: int) -> None:
    """Remove the root of `heap`, which has `new_size + 1` entries."""
    index = 0
    distance, node = heap[new_size, 0], heap[new_size, 1]
    while 2 * index + 1 < new_size:
        child = 2 * index + 1
        child += child + 1 < new_size and heap[child + 1, 0] < heap[child, 0]
        if heap[child, 0] >= distance:
            break
        heap[index, 0], heap[index, 1] = heap[child, 0], heap[child, 1]
        index = child
    heap[index, 0], heap[index, 1] = distance, node


@noinline
def _find_augmenting_path(
    graph: BipartiteGraph, state: AssignmentState, paths: ShortestPaths, source: int
) -> tuple[int, int, int]:
    """Run Dijkstra's algorithm on the reduced costs from `source`, and update the dual variables.

    Return (right node, left node, scanned edge count). The shortest path ends at the right node,
    which has spare capacity. If that is `NO_INDEX`, it ends at the left node, which becomes
    unmatched.
    """
    paths.visited_left[0] = source
    paths.left_distance[source] = 0
    left_count, scanned_count, right_count, heap_size = 1, 0, 0, 0
    min_distance, end_right, end_left = INFINITE_DISTANCE, NO_INDEX, NO_INDEX
    while True:
        while scanned_count < left_count:
            left = paths.visited_left[scanned_count]
            scanned_count += 1
            unmatched_distance = paths.left_distance[left] + state.profit[left]
            if unmatched_distance < min_distance:
                min_distance, end_right, end_left = unmatched_distance, NO_INDEX, left
            for edge in range(graph.edge_offsets[left], graph.edge_offsets[left + 1]):
                right = graph.right_nodes[edge]
                distance = unmatched_distance + state.price[right] - graph.gains[edge]
                if distance < min(paths.right_distance[right], min_distance):
                    if paths.right_distance[right] == INFINITE_DISTANCE:
                        paths.visited_right[right_count] = right
                        right_count += 1
                    paths.right_distance[right] = distance
                    paths.right_parent_edge[right] = edge
                    if state.capacity[right]:
                        min_distance, end_right = distance, right
                    else:
                        _push_heap(paths.heap, heap_size, distance, right)
                        heap_size += 1
        if not heap_size or paths.heap[0, 0] >= min_distance:
            break
        distance, right = paths.heap[0, 0], paths.heap[0, 1]
        heap_size -= 1
        _pop_heap(paths.heap, heap_size)
        is_current = distance == paths.right_distance[right]  # stale entries stay in the heap
        edge = state.first_used_edge[right] if is_current else NO_INDEX
        while edge != NO_INDEX:
            left = graph.left_nodes[edge]
            if state.flow[edge] and paths.left_distance[left] == INFINITE_DISTANCE:
                paths.left_distance[left] = distance
                paths.left_parent_edge[left] = edge
                paths.visited_left[left_count] = left
                left_count += 1
            edge = state.next_used_edge[edge]

    edge_count = 0
    for left in paths.visited_left[:left_count]:
        edge_count += graph.edge_offsets[left + 1] - graph.edge_offsets[left]
        state.profit[left] -= min_distance - paths.left_distance[left]
        paths.left_distance[left] = INFINITE_DISTANCE
    for right in paths.visited_right[:right_count]:
        state.price[right] += max(min_distance - paths.right_distance[right], 0)
        paths.right_distance[right] = INFINITE_DISTANCE
    return end_right, end_left, edge_count


@inline
def _add_flow(state: AssignmentState, edge: int, right: int, amount: int) -> None:
    state.flow[edge] += amount
    if state.next_used_edge[edge] == edge:
        state.next_used_edge[edge] = state.first_used_edge[right]
        state.first_used_edge[right] = edge


@kernel
def assign_left_nodes(
    graph: BipartiteGraph, state: AssignmentState, paths: ShortestPaths, start: int, scan_limit: int
) -> int:
    """Assign the supply of the left nodes from `start`, until `scan_limit` edges are scanned.

    Return the first node that still has supply, or else the left node count. On entry,
    `profit + price >= gain` must hold on every edge, with equality on those that have flow.
    """
    scanned_count = 0
    for source in range(start, len(state.supply)):
        while state.supply[source]:
            if scanned_count >= scan_limit:
                return source
            end_right, end_left, edge_count = _find_augmenting_path(graph, state, paths, source)
            scanned_count += edge_count

            # Find the bottleneck of the path.
            amount = state.supply[source]
            if end_right != NO_INDEX:
                amount = min(amount, state.capacity[end_right])
                end_left = graph.left_nodes[paths.right_parent_edge[end_right]]
            left = end_left
            while left != source:
                backward_edge = paths.left_parent_edge[left]
                amount = min(amount, state.flow[backward_edge])
                left = graph.left_nodes[paths.right_parent_edge[graph.right_nodes[backward_edge]]]

            # Augment the flow along the path, from its end back to the source.
            state.supply[source] -= amount
            if end_right != NO_INDEX:
                state.capacity[end_right] -= amount
                _add_flow(state, paths.right_parent_edge[end_right], end_right, amount)
            while end_left != source:
                state.flow[paths.left_parent_edge[end_left]] -= amount
                right = graph.right_nodes[paths.left_parent_edge[end_left]]
                _add_flow(state, paths.right_parent_edge[right], right, amount)
                end_left = graph.left_nodes[paths.right_parent_edge[right]]
    return len(state.supply)
