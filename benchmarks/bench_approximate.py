"""Exact search compared with hnswlib, at the smallest `ef` that reaches each target recall."""

import itertools
import statistics

import hnswlib
import numpy as np
import vector_corpora
from harness import format_duration, print_header, print_row
from measurement import time_call

import costheta as ct

TARGET_RECALLS = (0.99, 0.999)


def _time_median(run, repeat_count):
    """Return the formatted median duration of `repeat_count` calls."""
    return format_duration(statistics.median(time_call(run)[1] for _ in range(repeat_count)))


def report_approximate_search(embeddings):
    queries, corpus = vector_corpora.split_queries(embeddings)
    index = ct.Index(corpus)
    graph = hnswlib.Index("cosine", corpus.shape[1])
    graph.init_index(len(corpus), M=16, ef_construction=200)
    graph.set_num_threads(ct.thread_count())
    graph_build_time = _time_median(lambda: graph.add_items(corpus), 1)
    tenth_scores = index.search(queries).to_arrays()[1][:, -1:]
    query_cycle = itertools.cycle(queries)

    def report_index(name, recall, build_time, search):
        batch_time = _time_median(lambda: search(queries), 7)
        single_query_time = _time_median(lambda: search(next(query_cycle)), 500)
        print_row(name, f"{recall:.2%}", build_time, batch_time, single_query_time)

    def search_graph(query_rows):
        return graph.knn_query(query_rows, 10)

    print_header("Index", "Recall", "Build", f"{len(queries):,} queries", "One query")
    report_index("costheta", 1, _time_median(lambda: ct.Index(corpus), 3), index.search)
    remaining_recalls = list(TARGET_RECALLS)
    for ef in np.geomspace(20, 2000, 60).astype(int).tolist():
        graph.set_ef(ef)
        _, distances = search_graph(queries)
        # A hit is correct if it reaches the exact tenth score, so ties do not lower the recall.
        recall = (1 - distances >= tenth_scores - 1e-5).mean()
        if recall >= remaining_recalls[0]:
            report_index(f"hnswlib, ef = {ef}", recall, graph_build_time, search_graph)
            remaining_recalls.pop(0)
            if not remaining_recalls:
                return
