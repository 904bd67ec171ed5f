"""`identify` and its command, on vectors and on images."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import costheta as ct
from costheta.tasks import identify_threshold
from tests.support.command_runner import (
    assert_command_error,
    create_command_runner,
    parse_result_table,
)
from tests.support.image_samples import draw_scene


@pytest.fixture(autouse=True)
def isolate_test(monkeypatch, tmp_path):
    """Run in an empty working directory, without the embedding cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COSTHETA_CACHE", "off")


@pytest.fixture
def run_command(monkeypatch, capsys):
    return create_command_runner(monkeypatch, capsys)


def make_labeled_vectors(seed, label_count, items_per_label, noise=0.4):
    """Return vectors scattered around one random center for each label, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(label_count), items_per_label)
    centers = rng.normal(size=(label_count, 48))
    return centers[labels] + rng.normal(0, noise, (len(labels), 48)), labels


def compute_cosine_matrix(left, right):
    left = left / np.linalg.norm(left, axis=1, keepdims=True)
    right = right / np.linalg.norm(right, axis=1, keepdims=True)
    return left @ right.T


def embed_thumbnails(images):
    return np.array([np.ravel(image.resize((6, 6))) - 128.0 for image in images])


def save_image(path, seed, offset=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    draw_scene(seed, (130, 130)).crop((offset, 0, offset + 120, 120)).save(path)


@pytest.mark.parametrize("convert_vectors", [np.array, np.ndarray.tolist, sparse.csr_array])
def test_identify_equals_brute_force_search(convert_vectors):
    vectors, labels = make_labeled_vectors(0, 40, 4)
    has_enrolled_label = labels < 30
    is_in_gallery = has_enrolled_label & (np.arange(160) % 4 < 2)
    gallery, probes = vectors[is_in_gallery], vectors[~is_in_gallery]
    gallery_labels = labels[is_in_gallery]
    result = ct.identify(convert_vectors(gallery), convert_vectors(probes), labels=gallery_labels)

    scores = compute_cosine_matrix(probes, gallery)
    best_rows, best_scores = scores.argmax(axis=1), scores.max(axis=1)
    nearest_labels = gallery_labels[best_rows]
    is_accepted = best_scores >= result.threshold.min_score
    table = result.table
    assert table["score"].to_numpy() == pytest.approx(best_scores, abs=1e-11)
    assert table["gallery_row"].to_list() == best_rows.tolist()
    assert table["nearest"].to_list() == nearest_labels.tolist()
    assert table["label"].to_list() == np.where(is_accepted, nearest_labels, None).tolist()
    assert table["status"].to_list() == np.where(is_accepted, "known", "unknown").tolist()
    assert (is_accepted == has_enrolled_label[~is_in_gallery]).mean() > 0.97


@pytest.mark.parametrize(("label_count", "items_per_label"), [(30, 1), (30, 5), (8, 80), (300, 2)])
@pytest.mark.parametrize("target_rate", [0.01, 0.1])
def test_identify_accepts_impostors_near_false_match_rate(
    label_count, items_per_label, target_rate
):
    observed_rates, is_in_interval = [], []
    for seed in range(30):
        # With little noise, the scores of one label's items are strongly correlated.
        gallery, labels = make_labeled_vectors(seed, label_count, items_per_label, noise=0.2)
        impostors, _ = make_labeled_vectors(1000 + seed, 500, 1, noise=0.2)
        result = ct.identify(gallery, impostors, labels=labels, false_match_rate=target_rate)
        observed_rate = (result.table["status"] == "known").mean()
        lower_bound, upper_bound = result.threshold.interval
        observed_rates.append(observed_rate)
        is_in_interval.append(lower_bound <= observed_rate <= upper_bound)
    assert target_rate / 10 < np.mean(observed_rates) < target_rate * 1.4
    assert np.mean(is_in_interval) >= 0.9


def calibrate_threshold(gallery, labels):
    return ct.identify(gallery, gallery[0], labels=labels, false_match_rate=0.25).threshold


def test_threshold_equals_leave_one_out_statistics():
    gallery, labels = make_labeled_vectors(1, 200, 3, noise=1.0)
    threshold = calibrate_threshold(gallery, labels)
    scores = compute_cosine_matrix(gallery, gallery)
    np.fill_diagonal(scores, -1)

    impostor_scores = np.where(labels[:, None] == labels, -1, scores)
    false_match_rate = (impostor_scores.max(axis=1) >= threshold.min_score).mean()
    assert false_match_rate == pytest.approx(0.25, abs=0.01)
    assert set(threshold.closest) == set(np.unravel_index(impostor_scores.argmax(), scores.shape))

    has_correct_label = labels[scores.argmax(axis=1)] == labels
    is_identified = has_correct_label & (scores.max(axis=1) >= threshold.min_score)
    assert 0 < threshold.miss_rate == pytest.approx(1 - is_identified.mean())


def test_threshold_is_stable_on_code_paths_for_large_galleries(monkeypatch):
    gallery, labels = make_labeled_vectors(1, 200, 3, noise=1.0)
    expected = calibrate_threshold(gallery, labels)
    monkeypatch.setattr(identify_threshold, "_MAX_MASKED_LABEL_SIZE", 2)
    assert calibrate_threshold(gallery, labels) == expected
    monkeypatch.setattr(identify_threshold, "_MIN_SAMPLE_SIZE", 10)
    sampled = calibrate_threshold(gallery, labels)
    assert sampled.min_score == pytest.approx(expected.min_score, abs=0.01)


def test_identify_warns_when_gallery_is_too_small_for_rate(caplog):
    gallery, labels = make_labeled_vectors(2, 12, 1)
    ct.identify(gallery, gallery, labels=labels, false_match_rate=0.3)
    assert not caplog.text
    threshold = ct.identify(gallery, gallery, labels=labels).threshold
    assert re.search(r"\b12 labels.* 1%", caplog.text)
    assert threshold.lowest_measurable > 0.1
    assert threshold.miss_rate is None


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["a", "b"], {"false_match_rate": 1}, ["a", "b"]),
        (["a", "b"], {"min_score": 0.8}, [None, "b"]),
        (["a", "a"], {"min_score": 0.8}, [None, "a"]),
    ],
    ids=["closed_set", "min_score", "single_label"],
)
def test_identify_applies_explicit_operating_point(labels, options, expected):
    gallery, probes = [[1, 0, 0], [0, 1, 0]], [[-1, -2, 0], [3, 4, 0]]
    result = ct.identify(gallery, probes, labels=labels, **options)
    assert result.table["label"].to_list() == expected
    assert (result.threshold is None) == (len(set(labels)) == 1)


def test_identify_skips_missing_labels_or_vectors_in_pandas_frames(caplog):
    gallery = pd.DataFrame(
        {
            "Name": ["unknown", "bo", "BO. ", None, "cy"],  # "unknown" is also a status
            "note": list("vwxyz"),
            "vector": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], None],
        }
    )
    probes = pd.DataFrame(
        {"score": [7, 8, 9, 6], "v": [[9, 1, 0, 0], [0, 0, 1, 0], None, [0, 0, 0, 0]]}
    )
    table = ct.identify(gallery, probes, on_zero="skip").table
    assert isinstance(table, pd.DataFrame)
    assert table["score"].tolist() == [7, 8, 9, 6]
    assert table["status"].tolist() == ["known", "unknown", "blank", "blank"]
    assert table["label"].fillna("-").tolist() == ["unknown", "-", "-", "-"]
    assert table["ct_score"][1] == 0
    assert any("label" in message and "row 3" in message for message in caplog.messages)
    assert re.search(r"\bcy\b", caplog.text)


@pytest.mark.parametrize("labels", [["a", np.nan, "b"], np.array(["a", np.nan, "b"], object)])
def test_identify_treats_nan_label_as_missing(labels, caplog):
    result = ct.identify(np.eye(3), np.eye(3), labels=labels)
    assert result.table["label"].to_list() == ["a", None, "b"]
    assert any("label" in message and "row 1" in message for message in caplog.messages)
    assert "100%" in caplog.text


def test_identify_returns_empty_table_without_probes():
    assert ct.identify(np.eye(3), [], labels=[1, 2, 3]).table.is_empty()


def test_identify_accepts_collection_as_gallery():
    gallery = ct.Collection(pl.DataFrame({"voice": np.eye(3), "label": list("abc")}), on="voice")
    assert ct.identify(gallery, [0, 2, 0]).table["label"].to_list() == ["b"]


@pytest.mark.parametrize(
    ("gallery", "options", "pattern"),
    [
        (np.eye(3), {}, "gallery.*no labels"),
        (np.eye(3), {"labels": [1, 2]}, r"\b2\b.*\b3 rows"),
        (np.eye(3), {"labels": ["a"] * 3}, "label.*'a'"),
        (np.eye(3), {"labels": [None] * 3}, "Every label"),
        (np.eye(2), {"labels": [1, 2]}, r"\b3\b.*\b2\b"),
        (np.eye(3)[[0, 1, 0]], {"labels": [5, 6, 7]}, r"row 0\b.*\b5\b.*row 2\b.*\b7\b"),
        (np.diag([1, 0, 1]), {"labels": [1, 2, 3]}, r"gallery row 1\b.*on_zero"),
        (np.eye(3), {"labels": [1, 2, 3], "model": "any"}, "vectors already"),
        (np.eye(3), {"false_match_rate": 5}, r"false.match.rate.*\b5\b"),
        (np.eye(3), {"false_match_rate": 0.1, "min_score": 0.5}, "false.match.rate.*score"),
        (["a.png", "b.png"], {"labels": [1, 2]}, "gallery.*vectors.*model"),
        (pl.DataFrame({"a": [1], "b": [2], "v": [[1, 2]]}), {}, r"labels.*\['a', 'b'\]"),
        (pl.DataFrame({"label": ["a"]}), {}, r"gallery.*\['label'\]"),
    ],
)
def test_identify_rejects_invalid_arguments(gallery, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        ct.identify(gallery, [1, 2, 3], **options)


@pytest.fixture
def image_galleries():
    """Write the same labeled images as `nested/`, `flat/` and `flat/list.csv`, and `probes/`."""
    for seed, label in enumerate(["ant", "bee", "cat"]):
        save_image(f"nested/{label}/2020/1.png", seed)
        save_image(f"flat/{label}.png", seed)
    save_image("nested/unlabeled.png", 9)
    Path("flat/list.csv").write_text("file,person\nant.png,ant\nbee.png,bee\nflat/cat.png,cat\n")
    save_image("probes/1.png", 2, offset=3)
    save_image("probes/2.png", 9)
    Path("probes/3.png").write_bytes(b"corrupt")


@pytest.mark.usefixtures("image_galleries")
@pytest.mark.parametrize("gallery", ["nested", "flat", "flat/list.csv"])
def test_identify_reads_labels_from_directories_file_names_or_table(gallery, caplog):
    table = ct.identify(gallery, "probes", model=embed_thumbnails).table
    assert table["status"].to_list() == ["known", "unknown", "unreadable"]
    assert table["label"][0] == "cat"
    assert "cat" in table["gallery_path"][0]
    assert table["path"][0] == "probes/1.png"
    assert ("unlabeled.png" in caplog.text) == (gallery == "nested")


@pytest.mark.usefixtures("image_galleries")
def test_identify_accepts_probe_as_path_image_or_array_list():
    image = draw_scene(2, (130, 130))
    for probe in ("probes/1.png", image, [np.asarray(image)]):
        table = ct.identify("flat", probe, model=embed_thumbnails).table
        assert table["label"].to_list() == ["cat"]


def test_identify_treats_pixel_array_as_single_probe():
    gallery = [draw_scene(seed, (40, 30)) for seed in range(3)]

    def embed_as_list(images):
        return list(embed_thumbnails(images))

    result = ct.identify(gallery, np.asarray(gallery[1]), labels=list("abc"), model=embed_as_list)
    assert result.table["probe", "label", "score"].rows() == [(0, "b", 1.0)]


def test_identify_command_labels_images_with_default_model(run_command):
    pytest.importorskip("transformers")
    for seed in range(4):
        save_image(f"gallery/class {seed}/1.png", seed)
    save_image("probes/a.png", 3, offset=2)
    save_image("probes/b.png", 9)
    result = run_command("identify", "gallery", "probes", "--false-match-rate", "0.05")
    assert parse_result_table(result)["label"].to_list() == ["class 3", None]
    assert "2 probes: 1 known, 1 unknown." in result.stderr


def write_voice_files():
    Path("voices.csv").write_text('id,speaker,v\n1,007,"[1, 0, 0]"\n2,08,"[0, 1, 0]"\n')
    np.save("calls.npy", [[9, 1, 0], [0, 0, 1]])


def test_identify_command_labels_vectors(run_command):
    write_voice_files()
    result = run_command("identify", "voices.csv", "calls.npy", "--labels", "speaker")
    table = parse_result_table(result)[:, :3]
    assert table.columns == ["probe", "status", "label"]
    assert table.rows() == [("0", "known", "007"), ("1", "unknown", None)]
    assert "about 1% of" in result.stderr


def test_identify_command_rejects_output_that_is_input(run_command):
    write_voice_files()
    result = run_command("identify", "voices.csv", "calls.npy", "-o", "voices.csv")
    assert_command_error(result, r"voices\.csv.*input")
