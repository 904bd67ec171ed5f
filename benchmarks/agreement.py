"""Compare costheta's result with a peer's. Each function describes the mismatch or returns None."""

import numpy as np

import costheta as ct

FLOAT32_TOLERANCE = 2e-5  # the rounding error allowed for the peers' float32 sums


def find_score_mismatch(result, peer_scores, tolerance=FLOAT32_TOLERANCE):
    """Compare scores and ignore row indices, because each peer breaks top-k ties differently."""
    scores = np.ravel(result.score if isinstance(result, ct.Matches) else result)
    peer_scores = np.ravel(peer_scores)
    if scores.shape != peer_scores.shape:
        return f"costheta returned {len(scores)} scores and the peer {len(peer_scores)}"
    max_error = np.abs(scores - peer_scores).max()
    return None if max_error <= tolerance else f"scores differ by up to {max_error:.2g}"


def find_pair_mismatch(matches, peer_pairs, min_score):
    """Compare with (left, right, score) arrays. An absent pair counts as scoring `min_score`."""
    scores = _index_scores_by_pair(matches.left, matches.right, matches.score)
    peer_scores = _index_scores_by_pair(*peer_pairs)
    mismatch_count = sum(
        abs(scores.get(pair, min_score) - peer_scores.get(pair, min_score)) > FLOAT32_TOLERANCE
        for pair in scores | peer_scores
    )
    return f"{mismatch_count} pairs differ" if mismatch_count else None


def _index_scores_by_pair(left_indices, right_indices, scores):
    pairs = zip(left_indices.tolist(), right_indices.tolist(), strict=True)
    return dict(zip(pairs, scores.tolist(), strict=True))
