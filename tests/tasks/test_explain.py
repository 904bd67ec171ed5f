"""`explain` and `Explanation`."""

import math
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import sparse

import costheta as ct


@pytest.mark.parametrize("dimension_count", [1, 2, 9, 384])
def test_explain_agrees_with_textbook_formulas(dimension_count):
    a, b = np.random.default_rng(dimension_count).normal(size=(2, dimension_count))
    dot, norm_a, norm_b = math.fsum(a * b), math.hypot(*a), math.hypot(*b)
    cosine = dot / (norm_a * norm_b)
    expected_attributes = {
        "dot": dot,
        "norm_a": norm_a,
        "norm_b": norm_b,
        "cosine": cosine,
        "unit_a": a / norm_a,
        "unit_b": b / norm_b,
        "shares": a * b / (norm_a * norm_b),
        "projection": dot / norm_b**2 * b,
        "shadow": cosine * norm_a,
        "angle": math.acos(cosine),
        "degrees": math.degrees(math.acos(cosine)),
        "euclidean": math.dist(a, b),
        "unit_euclidean": math.sqrt(2 - 2 * cosine),
    }
    explanation = ct.explain(a, b)
    for name, expected in expected_attributes.items():
        assert getattr(explanation, name) == pytest.approx(expected), name
    table_rows = str(explanation).split("\n\n")[1].splitlines()[1:]
    assert len(table_rows) == min(dimension_count, 9)
    assert sum(float(row.split()[-1]) for row in table_rows) == pytest.approx(cosine, abs=1e-5)


@pytest.mark.parametrize(("scale", "expected"), [(1e200, "beyond"), (1e-200, "too small for")])
def test_explain_reports_dot_product_outside_float64_range(scale, expected):
    text = str(ct.explain([3 * scale, 4 * scale], [4 * scale, 3 * scale]))
    assert f"= {expected} float64" in text and "the sum of the shares = 0.96" in text


def test_explain_keeps_only_stored_columns_of_sparse_vectors():
    a, b = (sparse.csr_array(([3.0, 4], [index, 2**35], [0, 2]), (1, 2**40)) for index in (5, 7))
    explanation = ct.explain(a, b)
    assert (explanation.width, explanation.cosine) == (2**40, 0.64)
    assert explanation.columns.tolist() == [5, 7, 2**35]


def test_explain_accepts_one_sparse_and_one_dense_vector():
    assert ct.explain(sparse.csr_array([[0, 3, 4]]), [0, 4, 3]).cosine == 0.96


def test_explain_accepts_tensors():
    torch = pytest.importorskip("torch")
    a = torch.tensor([3.0, 4], requires_grad=True)
    assert ct.explain(a, torch.tensor([[4, 3]], dtype=torch.bfloat16)).cosine == 0.96


def test_explain_applies_on_zero_policy():
    with pytest.raises(ct.ZeroVectorError, match="b is all zeros"):
        ct.explain([1, 2], [0, 0])
    skipped = ct.explain([1, 2], [0, 0], on_zero="skip")
    assert math.isnan(skipped.cosine) and "The cosine is undefined" in str(skipped)
    zeroed = ct.explain("", "?", on_zero="zero")
    assert zeroed.cosine == 0 and "a has no words" in str(zeroed)


@pytest.mark.parametrize(
    ("b", "expected"),
    [([2, 0], "point the same way"), ([0, 1], "point at right angles"), ([-1, 0], "exactly opp")],
)
def test_explanation_reading_describes_direction(b, expected):
    interpretation = ct.explain([1, 0], b).reading
    assert expected in interpretation and "0 is unrelated, not opposite" in interpretation


@pytest.mark.parametrize(
    ("a", "b", "options", "pattern"),
    [
        ([1, 2], [1, 2, 3], {}, "2 in a, 3 in b"),
        (np.eye(2), [1, 2], {}, r"a has shape \(2, 2\)"),
        ([], [], {}, r"a has shape \(0,\)"),
        ([1, math.nan], [1, 2], {}, "NaN"),
        ("tea", [1, 2], {}, "a has type str and b has type list"),
        ([1], [1], {"ngrams": 3}, "ngrams applies only to two texts"),
        ([1], [1], {"model": len}, "model apply only to texts and images"),
        ("lost.jpg", "gone.jpg", {}, "lost.jpg"),
    ],
)
def test_explain_rejects_invalid_input(a, b, options, pattern):
    with pytest.raises((ValueError, TypeError, OSError), match=pattern):
        ct.explain(a, b, **options)


def test_explain_has_no_terms_with_text_model():
    def embed_texts(texts):
        return [[len(text), 7 - len(text)] for text in texts]

    explanation = ct.explain("cat", "lion", model=embed_texts)
    assert explanation.cosine == 0.96 and explanation.words == {}
    assert "Columns are not words" in str(explanation)


def test_explanation_html_escapes_terms():
    explanation = ct.explain("tea", "tea")
    explanation.terms[0] = term = "<script>&amp;</script>"
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(explanation._repr_html_())
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"} and term in texts
