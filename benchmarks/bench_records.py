"""Speed and quality of `match`, `dedupe` and `cluster`, compared with their peers."""

import csv
import operator
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import text_corpora
import torch
from bench_linkage import create_grouper_run
from harness import Comparison, print_header, print_row, skip_result_check
from measurement import time_call
from sentence_transformers.util import community_detection
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import normalized_mutual_info_score

import costheta as ct

SEEDS = range(5)
WORDNET_CATEGORY_COUNT = 45
ORIGINAL_NAME_COUNT = 833_334
MISSPELLED_NAME_COUNT = 166_666


def _sample_unit_vectors(vectors, row_count):
    permutation = np.random.default_rng(0).permutation(len(vectors))
    return ct.normalize(vectors[permutation[:row_count]])


def _compute_grouper_indices(worker, function_name, *columns, **options):
    with create_grouper_run(worker, function_name, *columns, **options) as run:
        return pd.Series(run.apply_function(operator.call)[:, 0]).infer_objects()


def _compute_mean_centroid_cosine(unit_vectors, labels):
    """The cosines of a cluster's rows to their centroid sum to the norm of the rows' sum."""
    cluster_sums = (unit_vectors[labels == label].sum(axis=0, dtype=float) for label in set(labels))
    return sum(map(np.linalg.norm, cluster_sums)) / len(unit_vectors)


def _find_objective_mismatch(unit_vectors, result, peer_labels):
    """Report a mismatch if the peer's clusters have the higher mean cosine to their centroids."""
    objective = result["score"].mean()
    peer_objective = _compute_mean_centroid_cosine(unit_vectors, peer_labels)
    if objective >= peer_objective:
        return None
    return f"the mean cosine is {objective:.4f} for costheta and {peer_objective:.4f} for the peer"


def _cluster_with_kmeans(vectors, cluster_count, seed):
    return KMeans(cluster_count, random_state=seed).fit_predict(vectors)


def _cluster_texts_with_kmeans(texts, seed, stop_words=None):
    vectors = TfidfVectorizer(sublinear_tf=True, stop_words=stop_words).fit_transform(texts)
    return _cluster_with_kmeans(vectors, WORDNET_CATEGORY_COUNT, seed)


def iter_record_comparisons(embeddings, wordnet):
    dedupe_rows = _sample_unit_vectors(embeddings, 40_000)
    yield Comparison(
        f"dedupe: {len(dedupe_rows):,} embeddings at 0.8",
        partial(ct.dedupe, dedupe_rows, min_score=0.8),
        {"community_detection": lambda: community_detection(torch.from_numpy(dedupe_rows), 0.8, 2)},
        skip_result_check,
    )
    cluster_sizes = [(2_000, 10), (40_000, 10), (40_000, 50), (len(embeddings), 200)]
    for row_count, cluster_count in cluster_sizes:
        unit_vectors = _sample_unit_vectors(embeddings, row_count)
        yield Comparison(
            f"cluster: {len(unit_vectors):,} embeddings, {cluster_count} clusters",
            partial(ct.cluster, unit_vectors, k=cluster_count),
            {"KMeans": partial(_cluster_with_kmeans, unit_vectors, cluster_count, seed=0)},
            partial(_find_objective_mismatch, unit_vectors),
        )
    texts = text_corpora.read_definitions(wordnet)
    yield Comparison(
        f"cluster: {len(texts):,} definitions, {WORDNET_CATEGORY_COUNT} clusters",
        partial(ct.cluster, texts, k=WORDNET_CATEGORY_COUNT),
        {"TF-IDF and KMeans": partial(_cluster_texts_with_kmeans, texts, seed=0)},
        skip_result_check,
    )


def _report_abt_buy_accuracy(worker, directory):
    abt = pd.read_csv(directory / "Abt.csv", encoding="cp1252")
    buy = pd.read_csv(directory / "Buy.csv", encoding="cp1252")
    with (directory / "abt_buy_perfectMapping.csv").open() as file:
        _, *id_pairs = csv.reader(file)
    true_pairs = {(int(abt_id), int(buy_id)) for abt_id, buy_id in id_pairs}

    def compute_accuracy(abt_ids, buy_ids):
        return sum(pair in true_pairs for pair in zip(abt_ids, buy_ids, strict=True)) / len(abt)

    peer_indices = _compute_grouper_indices(
        worker, "match_most_similar", buy["name"], abt["name"], min_similarity=0.01
    )
    peer_accuracy = compute_accuracy(abt["id"], peer_indices.map(buy["id"]))
    for metric, one_to_one in (("top-1 accuracy", False), ("one-to-one accuracy", True)):
        matches = ct.match(abt, buy, on="name", min_score=0, one_to_one=one_to_one)
        accuracy = compute_accuracy(matches["left_id"], matches["right_id"])
        peer_cell = "" if one_to_one else f"string_grouper {peer_accuracy:.3f}"
        print_row(f"Abt-Buy names: {metric}", f"{accuracy:.3f}", peer_cell)


def _print_seed_summary(name, values, values_by_peer, precision):
    """Print the mean, minimum and maximum over `SEEDS`, for costheta and for each peer."""

    def format_summary(samples):
        mean, low, high = np.mean(samples), min(samples), max(samples)
        return f"{mean:.{precision}f} ({low:.{precision}f} to {high:.{precision}f})"

    peer_cells = [f"{peer} {format_summary(samples)}" for peer, samples in values_by_peer.items()]
    print_row(name, format_summary(values), "; ".join(peer_cells))


def _report_embedding_clusters(embeddings, cluster_count=50):
    unit_vectors = _sample_unit_vectors(embeddings, 40_000)
    objectives, peer_objectives = [], []
    for seed in SEEDS:
        objectives.append(ct.cluster(unit_vectors, k=cluster_count, seed=seed)["score"].mean())
        peer_labels = _cluster_with_kmeans(unit_vectors, cluster_count, seed)
        peer_objectives.append(_compute_mean_centroid_cosine(unit_vectors, peer_labels))
    name = f"{len(unit_vectors):,} embeddings, {cluster_count} clusters: mean cosine to centroid"
    _print_seed_summary(name, objectives, {"KMeans": peer_objectives}, precision=4)


def _report_text_clusters(wordnet_directory):
    texts = text_corpora.read_definitions(wordnet_directory)
    categories = text_corpora.read_categories(wordnet_directory)
    compute_nmi = partial(normalized_mutual_info_score, categories)
    results = (ct.cluster(texts, k=WORDNET_CATEGORY_COUNT, seed=seed) for seed in SEEDS)
    nmi_values = [compute_nmi(result["cluster"].fill_null(-1)) for result in results]
    nmi_by_peer = {
        peer: [compute_nmi(_cluster_texts_with_kmeans(texts, seed, stop_words)) for seed in SEEDS]
        for peer, stop_words in (("KMeans", None), ("without stop words", "english"))
    }
    name = f"Definitions, {WORDNET_CATEGORY_COUNT} clusters: NMI with their categories"
    _print_seed_summary(name, nmi_values, nmi_by_peer, precision=3)


def report_record_quality(worker, embeddings, wordnet, abt_buy):
    print_header("Workload", "costheta", "Peer")
    if abt_buy:
        _report_abt_buy_accuracy(worker, abt_buy)
    _report_embedding_clusters(embeddings)
    _report_text_clusters(wordnet)


def report_large_dedupe(place_names):
    """Time `costheta dedupe` on pairs of place names. One in five has a misspelled duplicate."""
    if not place_names:
        return
    names = text_corpora.generate_name_pairs(place_names, ORIGINAL_NAME_COUNT)
    names += [name[:3] + name[4:] for name in names[:MISSPELLED_NAME_COUNT]]
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "names.csv"), Path(directory, "groups.csv")
        pl.DataFrame({"name": names}).sample(fraction=1, shuffle=True, seed=0).write_csv(input_path)
        command = [sys.executable, "-m", "costheta", "dedupe", input_path, "-o", output_path]
        _, seconds = time_call(subprocess.run, command, check=True)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{len(names):,} names: {seconds:.1f} s, peak memory {peak_gigabytes:.2f} GB")
