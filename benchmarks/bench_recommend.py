"""The recommender compared with implicit and similaripy, which return arrays and not id tables."""

from functools import partial

import numpy as np
import polars as pl
import similaripy
import worker_peers
from harness import Comparison, print_header, print_row
from recommend_weights import build_item_vectors, build_preferences
from scipy import sparse

import costheta as ct
from costheta.tasks.recommend.inputs import DEFAULT_SHRINKAGE
from costheta.tasks.recommend.model import DAMPING_EXPONENT

NEIGHBOR_COUNT = 30
RECOMMENDATION_COUNT = 10
SPEED_DATASET = {
    "event_count": 10_000_000,
    "user_count": 200_000,
    "item_count": 50_000,
    "topic_count": 200,
}
QUALITY_DATASET = {
    "event_count": 200_000,
    "user_count": 4000,
    "item_count": 5000,
    "topic_count": 40,
}
IMPLICIT_MODELS = {
    "cosine": "CosineRecommender",
    "TF-IDF": "TFIDFRecommender",
    "BM25": "BM25Recommender",
}


def generate_events(event_count, user_count, item_count, topic_count):
    """Return (user, item) events with log-normal user activity and Zipf item popularity.

    Each user has three preferred topics, from which 60% of that user's events are drawn.
    """
    rng = np.random.default_rng(0)
    activity = np.minimum(rng.lognormal(0, 1.1, user_count), 80)
    users = rng.choice(user_count, event_count, p=activity / activity.sum())
    popularity = 1 / (np.arange(item_count) + 20.0)
    ranks = rng.choice(item_count, event_count, p=popularity / popularity.sum())
    preferred_topics = rng.integers(topic_count, size=(user_count, 3))
    topics = preferred_topics[users, rng.integers(3, size=event_count)]
    ranks_in_topic = ranks // topic_count * topic_count + topics
    ranks = np.where(rng.random(event_count) < 0.6, ranks_in_topic, ranks)
    return pl.DataFrame({"user": users, "item": rng.permutation(item_count)[ranks]})


def _read_movielens(directory):
    return pl.read_csv(directory / "ratings.csv").select("rating", user="userId", item="movieId")


def _build_rating_matrix(events, all_events):
    """Return the user x item sums of `events`, indexed by the sorted ids of `all_events`."""
    user_ids, item_ids = np.unique(all_events["user"]), np.unique(all_events["item"])
    indices = user_ids.searchsorted(events["user"]), item_ids.searchsorted(events["item"])
    ratings = events["rating"].to_numpy() if "rating" in events.columns else np.ones(len(events))
    return sparse.csr_matrix((ratings.astype(np.float32), indices), (len(user_ids), len(item_ids)))


def _build_similarity_matrix(recommender):
    hits = recommender.similar_items(k=NEIGHBOR_COUNT)
    item_ids = recommender.item_ids.to_numpy()
    indices = item_ids.searchsorted(hits["query"]), item_ids.searchsorted(hits["item"])
    return sparse.csr_matrix((hits["score"].to_numpy(), indices), (len(item_ids), len(item_ids)))


def _extract_top_scores(peer_result, k):
    """Return each row's top `k` scores, from a sparse matrix or implicit's (ids, scores)."""
    if not sparse.issparse(peer_result):
        return peer_result[1]
    matrix = peer_result.tocsr()
    row_sizes = np.diff(matrix.indptr)
    scores = np.zeros((len(row_sizes), max(k, row_sizes.max())))
    scores[np.arange(scores.shape[1]) < row_sizes[:, None]] = matrix.data
    return -np.sort(-scores)[:, :k]


def _find_ranking_mismatch(hits, peer_scores, query_ids):
    """Compare the scores at each rank and ignore item ids, because ties break differently."""
    scores = np.zeros(peer_scores.shape)
    scores[query_ids.to_numpy().searchsorted(hits[:, 0]), hits["rank"] - 1] = hits["score"]
    max_error = np.abs(scores - np.maximum(peer_scores, 0)).max()
    if max_error > 1e-4 * max(scores.max(), 1):
        return f"scores differ by up to {max_error:.2g}"
    return None


def _find_neighbor_mismatch(recommender, peer_result):
    similarities = sparse.csr_matrix(peer_result)
    similarities = similarities - sparse.diags(similarities.diagonal())
    return _find_ranking_mismatch(
        recommender.similar_items(k=NEIGHBOR_COUNT),
        _extract_top_scores(similarities, NEIGHBOR_COUNT),
        recommender.item_ids,
    )


def _iter_dataset_comparisons(worker, dataset_name, events):
    """The peers receive costheta's default weights, so all three compute the same scores."""
    options = {"rating": "rating"} if "rating" in events.columns else {}
    fit_recommender = partial(ct.Recommender, events, neighbors=NEIGHBOR_COUNT, **options)
    columns = {column.name: column.to_numpy() for column in events}
    build_vectors = partial(build_item_vectors, columns, DAMPING_EXPONENT, DEFAULT_SHRINKAGE)
    recommender = fit_recommender()
    rated_items = _build_rating_matrix(events, events)
    preferences = build_preferences(columns)
    positive_preferences = preferences.copy()
    positive_preferences.eliminate_zeros()
    item_vectors = build_vectors()
    thread_count = ct.thread_count()
    compute_top_k_product = partial(similaripy.dot_product, verbose=False, num_threads=thread_count)
    peer_k = NEIGHBOR_COUNT + 1  # each peer returns an item as its own neighbor

    def fit_similaripy_from_table():
        matrix = build_vectors()
        return compute_top_k_product(matrix.T, matrix, k=peer_k)

    peer_runs = {
        "implicit": worker.create_run(
            worker_peers.prepare_implicit_table_fit, build_vectors, peer_k, thread_count
        ),
        "similaripy": fit_similaripy_from_table,
    }
    name = f"Fit, all from the table, {dataset_name}"
    yield Comparison(name, fit_recommender, peer_runs, _find_neighbor_mismatch)

    peer_runs = {
        "implicit": worker.create_run(
            worker_peers.prepare_implicit_fit, item_vectors, peer_k, thread_count
        ),
        "similaripy": partial(
            compute_top_k_product, item_vectors.T.tocsr(), item_vectors, k=peer_k
        ),
    }
    name = f"Fit, peers from a prebuilt matrix, {dataset_name}"
    yield Comparison(name, fit_recommender, peer_runs, _find_neighbor_mismatch)

    similarities = _build_similarity_matrix(recommender)
    row_sums = np.asarray(similarities.sum(axis=1)).ravel()
    weights = (sparse.diags(1 / (1 + row_sums)) @ similarities).tocsr()
    k = RECOMMENDATION_COUNT
    peer_runs = {
        "implicit": worker.create_run(
            worker_peers.prepare_implicit_recommend, weights, preferences, k, thread_count
        ),
        "similaripy": partial(
            compute_top_k_product,
            positive_preferences,
            weights.astype(np.float32),
            k=k,
            filter_cols=rated_items,
        ),
    }

    def find_recommendation_mismatch(hits, peer_result):
        peer_scores = _extract_top_scores(peer_result, k)
        return _find_ranking_mismatch(hits, peer_scores, recommender.user_ids)

    yield Comparison(
        f"Top {k} for all users, {dataset_name}",
        partial(recommender.recommend, k=k),
        peer_runs,
        find_recommendation_mismatch,
    )


def iter_recommender_comparisons(worker, movielens):
    if movielens:
        yield from _iter_dataset_comparisons(worker, "MovieLens", _read_movielens(movielens))
    events = generate_events(**SPEED_DATASET)
    yield from _iter_dataset_comparisons(worker, f"{len(events):,} events", events)


def _iter_quality_datasets(movielens_directory):
    if movielens_directory:
        ratings = _read_movielens(movielens_directory)
        yield "MovieLens stars", ratings
        rng = np.random.default_rng(0)
        user_ids = ratings["user"].to_numpy()
        user_biases = rng.normal(0, 1, user_ids.max() + 1)
        log_offsets = user_biases[user_ids] + rng.normal(0, 1.3, len(ratings))
        play_counts = np.ceil(np.exp(log_offsets + 0.7 * ratings["rating"].to_numpy()))
        yield "MovieLens as play counts", ratings.with_columns(rating=play_counts)
        yield "MovieLens as unrated events", ratings.drop("rating")
    events = generate_events(**QUALITY_DATASET)
    event_counts = events.group_by("user", "item", maintain_order=True).len("rating")
    yield "Generated counts", event_counts.sample(fraction=1, shuffle=True, seed=0)


def _compute_mean_ndcg(rankings, test_matrix):
    """Return the mean nDCG of `rankings`: each user's item indices by rank, padded with -1."""
    relevant_counts = np.diff(test_matrix.indptr)
    discounts = 1 / np.log2(np.arange(RECOMMENDATION_COUNT) + 2)
    user_indices = np.arange(len(rankings))[:, None]
    hit_mask = (test_matrix[user_indices, rankings].toarray() > 0) & (rankings >= 0)
    ideal_dcg = np.cumsum(discounts)[np.minimum(relevant_counts, RECOMMENDATION_COUNT) - 1]
    return (hit_mask @ discounts / ideal_dcg)[relevant_counts > 0].mean()


def _compute_rankings(recommender, all_events):
    """Return each user's recommended item indices by rank, padded with -1."""
    hits = recommender.recommend(k=RECOMMENDATION_COUNT)
    user_ids, item_ids = np.unique(all_events["user"]), np.unique(all_events["item"])
    rankings = np.full((len(user_ids), RECOMMENDATION_COUNT), -1)
    user_indices = user_ids.searchsorted(hits["user"])
    rankings[user_indices, hits["rank"] - 1] = item_ids.searchsorted(hits["item"])
    return rankings


def _evaluate_implicit_models(worker, train_matrix, test_matrix):
    """Return the mean nDCG of each configuration of implicit, by name."""
    ndcg_by_name = {}
    for weighting, preferences in (("raw", train_matrix), ("binary", train_matrix.sign())):
        for model_name, class_name in IMPLICIT_MODELS.items():
            for neighbor_count in (10, 20, NEIGHBOR_COUNT, 100):
                rankings = worker.call_function(
                    worker_peers.compute_implicit_recommendations,
                    class_name,
                    neighbor_count,
                    preferences,
                    RECOMMENDATION_COUNT,
                )
                name = f"{model_name}, {weighting}, K={neighbor_count}"
                ndcg_by_name[name] = _compute_mean_ndcg(rankings, test_matrix)
    return ndcg_by_name


def report_recommender_quality(worker, movielens):
    """Print nDCG@10 with every fifth event held out. Every held-out item counts as relevant."""
    print_header("Dataset", "costheta", "implicit's cosine", "implicit's best", "Popular items")
    for name, events in _iter_quality_datasets(movielens):
        test_mask = np.arange(len(events)) % 5 == 4
        train_events, test_events = events.filter(~test_mask), events.filter(test_mask)
        train_matrix = _build_rating_matrix(train_events, events)
        test_matrix = _build_rating_matrix(test_events, events)
        rating_column = "rating" if "rating" in events.columns else None
        recommender = ct.Recommender(train_events, rating=rating_column)
        ndcg = _compute_mean_ndcg(_compute_rankings(recommender, events), test_matrix)
        peer_ndcg = _evaluate_implicit_models(worker, train_matrix, test_matrix)
        best_peer = max(peer_ndcg, key=peer_ndcg.get)
        popularity_ndcg = recommender.evaluate(test_events, relevant="any")["ndcg"][1]
        print_row(
            name,
            f"**{ndcg:.3f}**",
            f"{peer_ndcg['cosine, raw, K=20']:.3f}",
            f"{peer_ndcg[best_peer]:.3f} ({best_peer})",
            f"{popularity_ndcg:.3f}",
        )
