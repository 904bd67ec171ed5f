"""`Recommender` scores, compared with closed-form examples and with dense formulas.

A rating matrix here is dense, users x items, with 0 for no rating.
"""

import math

import numpy as np
import polars as pl
import pytest

import costheta as ct
from costheta.tasks.recommend import inputs, matrices

METHODS = ["item", "user"]
WEIGHTINGS = ["liking", "centred", "plain"]


def to_table(ratings):
    users, items = np.nonzero(ratings)
    return pl.DataFrame({"user": users, "item": items, "rating": np.array(ratings)[users, items]})


def fit_recommender(ratings, **options):
    return ct.Recommender(to_table(ratings), rating="rating", **options)


def score_first_user(ratings, **options):
    return dict(fit_recommender(ratings, **options).recommend(0)["item", "score"].rows())


def test_recommend_matches_closed_form_with_plain_weighting():
    ratings = [[5, 4, 0], [4, 5, 3], [1, 0, 4]]
    # The cosines of item 2 with items 0 and 1, then of user 0 with users 1 and 2.
    item_cosines = 16 / math.sqrt(42 * 25), 15 / math.sqrt(41 * 25)
    user_cosines = 40 / math.sqrt(41 * 50), 5 / math.sqrt(41 * 17)
    item_based = score_first_user(ratings, weighting="plain")
    assert item_based == pytest.approx({2: 5 * item_cosines[0] + 4 * item_cosines[1]})
    user_based = score_first_user(ratings, weighting="plain", method="user")
    assert user_based == pytest.approx({2: 3 * user_cosines[0] + 4 * user_cosines[1]})


def test_recommend_matches_closed_form_with_centred_weighting():
    ratings = [[5, 3, 0], [5, 2, 5]]  # centred: (1, -1) and (1, -2, 1)
    options = {"weighting": "centred", "shrinkage": 0}
    assert score_first_user(ratings, **options) == pytest.approx({2: 1 / math.sqrt(2)})
    user_based = score_first_user(ratings, method="user", **options)
    assert user_based == pytest.approx({2: 3 / math.sqrt(12)})


def test_recommend_matches_closed_form_with_default_weighting():
    ratings = [[4, 0], [5, 3]]  # preferences: (0.75) and (1, 0.5)
    damping = 2**-0.4
    cosine = damping / math.hypot(0.75, damping)
    similarity = cosine * math.sqrt(2 / 22 * 1 / 21)
    assert score_first_user(ratings) == pytest.approx({1: 0.75 * similarity / (1 + similarity)})
    similarity = damping / math.hypot(damping, 0.5) * math.sqrt(1 / 21 * 2 / 22)
    assert score_first_user(ratings, method="user") == pytest.approx({1: similarity * 0.5})


class DenseOracle:
    """The formulas of docs/guide/recommend.md, on a dense matrix of ratings from 1 to 5."""

    def __init__(self, ratings, method, weighting, neighbors, shrinkage):
        self.ratings = ratings
        self.rated_mask = ratings > 0
        self.is_item_based = method == "item"
        user_means = ratings.sum(1) / self.rated_mask.sum(1)
        self.preferences = {
            "liking": np.where(ratings >= 3, (ratings - 1) / 4, 0),
            "centred": (ratings - user_means[:, None]).round(12) * self.rated_mask,
            "plain": ratings * 1.0,
        }[weighting]
        damping_exponent = 0.4 if weighting == "liking" else 0

        def compute_similarities(vectors):
            vectors = vectors / np.maximum((vectors != 0).sum(0), 1) ** damping_exponent
            entry_counts = (vectors != 0).sum(1)
            norms = np.linalg.norm(vectors, axis=1)
            shrinkage_factors = np.sqrt(entry_counts / np.maximum(entry_counts + shrinkage, 1))
            scaled = vectors * (shrinkage_factors / np.maximum(norms, 1e-30))[:, None]
            return scaled @ scaled.T * (1 - np.eye(len(scaled)))

        self.item_similarities = compute_similarities(self.preferences.T)
        self.user_similarities = compute_similarities(self.preferences)
        similarities = self.item_similarities if self.is_item_based else self.user_similarities
        self.neighbors = np.zeros_like(similarities)
        for row, column, _, score in find_top_entries(similarities, neighbors):
            self.neighbors[row, column] = score
        self.item_weights = self.neighbors
        if weighting == "liking":
            self.item_weights = self.neighbors / (1 + self.neighbors.sum(1, keepdims=True))
        if self.is_item_based:
            self.scores = self.preferences @ self.item_weights
        else:
            self.scores = self.neighbors @ self.preferences

    def predict_ratings(self):
        ratings, mask = self.ratings, self.rated_mask
        mean = ratings[mask].mean()
        item_biases = ((ratings - mean) * mask).sum(0) / (mask.sum(0) + 5)
        user_biases = ((ratings - mean - item_biases) * mask).sum(1) / (mask.sum(1) + 5)
        baseline = mean + item_biases + user_biases[:, None]
        residual_sums, weight_sums = (
            matrix @ self.neighbors.T if self.is_item_based else self.neighbors @ matrix
            for matrix in ((ratings - baseline) * mask, mask)
        )
        return (baseline + residual_sums / (weight_sums + 0.5)).clip(1, 5)


def find_top_entries(scores, k):
    """Return (row, column, rank, score) for the `k` largest positive entries of each row."""
    scores = scores.round(12)
    return [
        (row, column, rank, scores[row, column])
        for row in range(len(scores))
        for rank, column in enumerate(np.argsort(-scores[row], kind="stable")[:k], 1)
        if scores[row, column] > 0
    ]


def assert_top_entries(result, scores, k):
    expected = find_top_entries(scores, k)
    assert len(expected) > 10
    assert [row[:3] for row in result.rows()] == [row[:3] for row in expected]
    assert result["score"].to_list() == pytest.approx([row[3] for row in expected], abs=1e-10)


def generate_ratings(seed):
    """Return 30 x 45 ratings in which user 0 rated every item, and every user rated item 0."""
    rng = np.random.default_rng(seed)
    rated_mask = rng.random((30, 45)) < 0.2
    rated_mask[0], rated_mask[:, 0] = True, True
    return rng.integers(1, 6, rated_mask.shape) * rated_mask


@pytest.mark.parametrize("shrinkage", [0, 7])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize("method", METHODS)
def test_recommender_agrees_with_dense_oracle(method, weighting, shrinkage, monkeypatch):
    monkeypatch.setattr(matrices, "_MAX_TERMS_PER_CHUNK", 2000)
    monkeypatch.setattr(inputs, "_MAX_KEY_BITS", 63 if shrinkage else 8)
    ratings = generate_ratings(shrinkage)
    options = {"method": method, "weighting": weighting, "neighbors": 6, "shrinkage": shrinkage}
    shuffled_table = to_table(ratings).sample(fraction=1, shuffle=True, seed=0)
    recommender = ct.Recommender(shuffled_table, rating="rating", **options)
    oracle = DenseOracle(ratings, **options)

    unrated_scores = oracle.scores * ~oracle.rated_mask
    assert_top_entries(recommender.recommend(k=4), unrated_scores, 4)
    for k in (3, 20):
        assert_top_entries(recommender.similar_items(k=k), oracle.item_similarities, k)
    assert_top_entries(recommender.similar_users(k=5), oracle.user_similarities, 5)
    item_mask = np.arange(45) % 2 == 1
    assert_top_entries(recommender.recommend(k=2, where=item_mask), unrated_scores * item_mask, 2)
    result = recommender.similar_items(k=3, where=item_mask)
    assert_top_entries(result, oracle.item_similarities * item_mask, 3)

    expected = oracle.predict_ratings()
    result = recommender.predict(*np.divmod(np.arange(ratings.size), 45))
    assert result["predicted"].to_numpy() == pytest.approx(expected.ravel())
    result = recommender.recommend(predict=True)
    assert result["predicted"].to_numpy() == pytest.approx(expected[result["user"], result["item"]])


@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_recommend_explains_scores_by_largest_terms(weighting, monkeypatch):
    monkeypatch.setattr(matrices, "_MAX_TERMS_PER_CHUNK", 200)
    ratings = generate_ratings(1)
    options = {"weighting": weighting, "neighbors": 9, "shrinkage": 3}
    oracle = DenseOracle(ratings, "item", **options)
    result = fit_recommender(ratings, **options).recommend(explain=True)
    assert result["because"].list.len().max() == 3
    for user, item, _, _, contributing_items, contributions in result.rows():
        terms = oracle.preferences[user] * oracle.item_weights[:, item]
        expected = find_top_entries(terms[None], 3)
        assert contributing_items == [entry[1] for entry in expected]
        assert contributions == pytest.approx([entry[3] for entry in expected])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("basket", "expected_items"), [([3, 8, 20], {3, 8, 20}), ({3: 5, 8: 4, 20: 1}, {3, 8})]
)
def test_for_items_contributions_sum_to_score(method, basket, expected_items):
    result = fit_recommender(generate_ratings(2), method=method).for_items(basket, explain=True)
    assert len(result) == 10 and not set(basket) & set(result["item"])
    assert set(result["because"].explode()) == expected_items
    assert result["because_score"].list.sum().to_list() == pytest.approx(result["score"].to_list())


def test_for_items_equals_recommend_for_same_ratings():
    ratings = generate_ratings(3)
    recommender = fit_recommender(ratings)
    basket = {item: rating for item, rating in enumerate(ratings[5].tolist()) if rating}
    expected = recommender.recommend(5).drop("user").rows()
    assert recommender.for_items(basket).rows() == expected != []


def test_similar_items_equals_neighbors_with_plain_weighting():
    ratings = generate_ratings(4)
    ratings[:, 7] = ratings[:, 6]
    result = fit_recommender(ratings, weighting="plain").similar_items(k=5)
    expected = ct.neighbors(ratings.T * 1.0, k=5)
    assert result["item"].to_list() == expected.right.tolist()
    assert result["score"].to_numpy() == pytest.approx(expected.score, abs=2e-12)
    assert result.row(6 * 5) == (6, 7, 1, 1.0)


def test_similar_items_shrinks_similarity_of_rare_item_by_default():
    rows = [(user, "A") for user in range(3)] + [(0, "rare")]
    rows += [(user, "common") for user in range(1, 9)]
    table = pl.DataFrame(rows, ["user", "item"], orient="row")
    assert ct.Recommender(table, weighting="plain").similar_items("A", 1)["item"][0] == "rare"
    assert ct.Recommender(table, neighbors=1).similar_items("A", 1)["item"][0] == "common"


@pytest.mark.parametrize("relevant", ["liked", "any"])
def test_evaluate_matches_closed_form(relevant):
    recommender = fit_recommender([[5, 5, 5, 0], [5, 5, 0, 0], [5, 0, 0, 0], [0, 0, 0, 5]])
    rows = [(2, 2, 5), (2, 99, 5), (2, 0, 5), (1, 2, 1), (50, 1, 5)]
    test_table = pl.DataFrame(rows, ["user", "item", "rating"], orient="row")
    result = recommender.evaluate(test_table, k=2, relevant=relevant)
    # User 2 is recommended items 1 and 2, and its relevant items are 2 and the unknown 99.
    # User 1 is recommended item 2, and gives it a low rating.
    rank_2_discount = 1 / math.log2(3)
    ndcg = rank_2_discount / (1 + rank_2_discount)
    recall, user_count, baseline_coverage = 0.5, 1, 0.5
    if relevant == "any":
        ndcg, recall, user_count, baseline_coverage = (ndcg + 1) / 2, 0.75, 2, 0.75
    assert result["model"].to_list() == ["neighbors", "popular"]
    assert result.row(0)[1:] == pytest.approx([ndcg, recall, 0.5, user_count])
    assert result.row(1)[1:] == pytest.approx([ndcg, recall, baseline_coverage, user_count])


@pytest.mark.parametrize("value_type", ["events", "counts", "stars"])
def test_evaluate_scores_high_only_with_planted_preferences(value_type):
    rng = np.random.default_rng(0)
    users = rng.integers(300, size=6000)

    def measure_ndcg(items):
        values = rng.zipf(1.5, 6000) if value_type == "counts" else rng.integers(2, 6, 6000)
        table = pl.DataFrame({"user": users, "item": items, "value": values})
        recommender = ct.Recommender(table, rating=None if value_type == "events" else "value")
        return recommender.evaluate()["ndcg"]

    model_ndcg, baseline_ndcg = measure_ndcg(users % 10 * 40 + rng.integers(40, size=6000))
    assert model_ndcg > 0.15 and model_ndcg > 5 * baseline_ndcg
    # With random items, a high nDCG could only come from test data leaking into the fit.
    assert measure_ndcg(rng.integers(400, size=6000))[0] < 0.04
