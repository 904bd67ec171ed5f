"""HTML reports, written by each command with `-o report.html`."""

import base64
import io
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import polars as pl
import pytest
from PIL import Image

from costheta.encoders.text.analysis import TextAnalyzer
from costheta.report.html import markup
from costheta.report.html import page as page_module
from costheta.report.html.highlighting import TermHighlighter
from costheta.report.html.page import sample_pairs
from costheta.report.html.slider import SliderScale
from tests.support.command_runner import create_command_runner, parse_result_table
from tests.support.image_samples import draw_scene

MARKUP_TEXT = '</script><!-- <img src=x onerror="document.title=1"> &amp; $body'
CHROMIUM_PATH = shutil.which("chromium")


class ElementTreeParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("img", "input"):  # void elements
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


def parse_body(html):
    parser = ElementTreeParser()
    parser.feed(html[html.index("<body") : html.index("</body>") + len("</body>")])
    return parser.builder.close()


def get_text(element):
    return "".join(element.itertext())


def find_texts(element, xpath):
    return list(map(get_text, element.iterfind(f".//{xpath}")))


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = ["Café kettles", "cafe kettle", "steel pan", "Steel pans", "tent", None]
    pl.DataFrame({"id": list("abcdef"), "name": names, "score": range(6)}).write_csv("a.csv")
    pl.DataFrame({"name": ["steel pan"], "secret": ["hidden"]}).write_csv("old.csv")
    np.save("v.npy", np.array([[100.0, 0], [99, 1], [-3, 50]]))
    return create_command_runner(monkeypatch, capsys)


@pytest.fixture
def render_report(run_command, tmp_path):
    """Return a function that runs a command with HTML output and returns the page's body."""

    def render_body(*arguments):
        result = run_command(*arguments, "-o", "report.html")
        assert result.status == 0, result.stderr
        html = (tmp_path / "report.html").read_text("utf-8")
        assert str(tmp_path) not in html
        return parse_body(html)

    return render_body


@pytest.mark.parametrize(
    "command",
    [
        "search a.csv kettle --on name --explain",
        "search a.csv --queries a.csv --on name",
        "search a.csv --id id --like a --on name",
        "search v.npy 1,0 --metric dot",
        "search v.npy --queries v.npy",
        "match a.csv a.csv --on name -k 2 --keep-unmatched --explain",
        "match v.npy v.npy --min-score 1",
        "cluster a.csv --on name -k 2",
        "cluster v.npy -k 2",
    ],
)
def test_report_contains_same_scores_as_csv(run_command, render_report, command):
    table = parse_result_table(run_command(*command.split()), infer_schema=True)
    expected = table["ct_score" if "ct_score" in table else "score"].drop_nulls()
    page = render_report(*command.split())
    actual = [float(element.get("value")) for element in page.iter("data")]
    assert actual and sorted(actual) == sorted(expected)


def test_dedupe_report_shows_duplicates_beside_kept_row(render_report):
    page = render_report("dedupe", "a.csv", "--on", "name", "--min-score", "0.5")
    cards = [find_texts(card, "dl[@class='compared']//dd") for card in page.iter("section")]
    assert cards == [["Café kettles", "cafe kettle"], ["steel pan", "Steel pans"]]
    assert find_texts(page, "mark")[:4] == ["Café", "kettles", "cafe", "kettle"]
    notes = get_text(page.find(".//details"))
    assert "below 0.5 are omitted" in notes and "regroup" in notes and "not shown: 2" in notes


def test_dedupe_report_excludes_data_absent_from_result(render_report):
    arguments = "dedupe", "a.csv", "--on", "name", "--min-score", "0.5"
    page = render_report(*arguments, "--against", "old.csv")
    assert len(find_texts(page, "data")) == 3 and "hidden" not in get_text(page)
    assert find_texts(render_report(*arguments, "--kept-only"), "tr/td[1]") == list("acef")


def test_search_report_marks_query_without_hits(render_report):
    page = render_report("search", "a.csv", "zzzz")
    assert find_texts(page, "li[@class='empty']") == ["No hits"]


def test_dedupe_report_has_no_slider_without_duplicates(render_report):
    page = render_report("dedupe", "old.csv", "--on", "name")
    assert "0 duplicates" in get_text(page) and page.find(".//form") is None


def test_calibrate_report_is_table(render_report):
    pl.DataFrame({"score": [0.9, 0.1], "ok": ["yes", "no"]}).write_csv("labelled.csv")
    page = render_report("calibrate", "labelled.csv", "--label", "ok")
    assert "precision" in find_texts(page, "th") + find_texts(page, "td")


@pytest.mark.parametrize(
    ("options", "expected_heading"),
    [([], "Duplicates in &lt;.parquet"), (["--kept-only"], "Results")],
)
def test_report_escapes_markup_and_control_characters(render_report, options, expected_heading):
    pl.DataFrame({"<b>&": [MARKUP_TEXT + "\u202e\0"] * 2}).write_parquet("&lt;.parquet")
    page = render_report("dedupe", "&lt;.parquet", *options)
    assert MARKUP_TEXT + r"\u202e\x00" in find_texts(page, "td") + find_texts(page, "dd")
    assert "<b>&" in find_texts(page, "th") + find_texts(page, "dt")
    assert find_texts(page, "h1") == [expected_heading]
    assert len(find_texts(page, "script")) == 1 and not find_texts(page, "img")


def test_report_truncates_wide_row_around_highlights(render_report):
    long_text = "word " * 200 + "kettle" + " word" * 200
    pl.DataFrame({"text": [long_text]} | {f"c{i}": [i] for i in range(9)}).write_csv("long.csv")
    page = render_report("search", "long.csv", "kettles")
    assert find_texts(page, "mark") == ["kettles", "kettle"]
    notes = get_text(page.find(".//details"))
    assert "not shown: c7, c8." in notes and "Long cells are truncated" in notes


def test_report_thumbnails_are_oriented_and_have_no_metadata(render_report, tmp_path):
    (tmp_path / "images").mkdir()
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Camera"})  # the Orientation and Make tags
    for file_name in ("a.jpg", "be\u0301.jpg"):
        draw_scene(1).save(tmp_path / "images" / file_name, exif=exif, comment=b"private")
    for arguments in (["dedupe", "images"], ["search", "images", "images/a.jpg", "-k", "1"]):
        urls = [image.get("src") for image in render_report(*arguments).iter("img")]
        assert len(urls) == 2
        for url in urls:
            jpeg_bytes = base64.b64decode(url.partition(",")[2])
            assert Image.open(io.BytesIO(jpeg_bytes)).size == (150, 200)
            assert b"Camera" not in jpeg_bytes and b"private" not in jpeg_bytes


@pytest.mark.parametrize(
    ("text", "other_text", "expected"),
    [
        ("The Straße, running", "the STRASSE runs", ["Straße", "running"]),
        ("men's X-100/Black 3,5", "mens black 3.5", ["men's", "Black", "3,5"]),
        ("concat cat", "cats", ["cat"]),
        ("東京都の天気", "明日の東京", ["東京"]),
        ("ﬁne 🙂 œuf", "oeuf fine", ["ﬁne", "œuf"]),
    ],
)
def test_find_spans_locates_shared_terms(text, other_text, expected):
    analyzer = TextAnalyzer.from_options(language="english", stop_words=None)
    highlighter = TermHighlighter([text, other_text], analyzer)
    spans = highlighter.find_spans(text, highlighter.get_terms(other_text))
    assert [text[start:stop] for start, stop in spans] == expected


@pytest.mark.parametrize(
    ("magnitude", "min_score"), [(1, None), (1, -0.99995), (1e4, None), (1e200, 0.0)]
)
def test_slider_scale_counts_are_exact_at_every_threshold(magnitude, min_score):
    scores = np.random.default_rng(0).integers(-999, 1001, 500) / 1000 * magnitude
    scale = SliderScale.from_scores(scores, min_score)
    accepted_mask = scores >= np.array(list(map(float, scale.labels)))[:, None]
    assert accepted_mask[0].all() and 200 <= len(accepted_mask) <= 2002
    assert scale.count_accepted_scores(scores).tolist() == accepted_mask.sum(axis=1).tolist()
    assert scale.find_threshold_indices(scores).tolist() == (accepted_mask.sum(axis=0) - 1).tolist()
    assert all(float(scale.format_score(score)) <= score for score in scores.tolist())


def test_sample_pairs_includes_rare_scores_when_one_score_dominates():
    threshold_indices = np.concatenate([np.full(100_000, 500), np.arange(500)])
    left_indices = np.arange(len(threshold_indices)) // 10
    sample_indices = sample_pairs(left_indices, threshold_indices, 2000)
    assert len(set(sample_indices)) == 2000
    assert set(threshold_indices[sample_indices]) == set(range(501))


# Sets the threshold to 0.5, and records the visible scores of each view in an attribute.
DRIVER_SCRIPT = """
const visibleScores = {}, slider = document.getElementById("slider");
const labels = JSON.parse(slider.form.dataset.counts).labels;
slider.value = labels.findIndex((label) => +label === 0.5);
for (const view of ["all", "accepted", "below", "near"]) {
  slider.form.elements.view.value = view;
  slider.dispatchEvent(new Event("input", { bubbles: true }));
  visibleScores[view] = [...document.querySelectorAll(".row data")]
    .filter((element) => element.checkVisibility())
    .map((element) => +element.value);
}
document.body.dataset.visibleScores = JSON.stringify(visibleScores);
"""


def dump_dom(path, profile_directory):
    """Load `path` in headless Chromium, and return its HTML after the scripts have run."""
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update --dump-dom"""
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [CHROMIUM_PATH, *flags.split(), f"--user-data-dir={profile_directory}", path.as_uri()]
    return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()


@pytest.mark.skipif(CHROMIUM_PATH is None, reason="needs chromium on PATH")
def test_slider_filters_rows_in_browser_under_csp(render_report, tmp_path, monkeypatch):
    read_resource = markup._read_resource

    def read_resource_with_driver(file_name):
        return read_resource(file_name) + (DRIVER_SCRIPT if file_name == "page.js" else "")

    monkeypatch.setattr(markup, "_read_resource", read_resource_with_driver)
    monkeypatch.setattr(page_module, "_MAX_PAIR_COUNT", 40)
    vectors = np.random.default_rng(0).normal(size=(300, 3))
    pl.DataFrame({"v": vectors, "note": [MARKUP_TEXT] * 300}).write_parquet("v.parquet")
    render_report("search", "v.parquet", "1,0,0", "-k", "300")
    path = tmp_path / "report.html"
    unhashed_script = "<script>document.body.dataset.ran = 1</script>"
    html = path.read_text("utf-8").replace("</body>", f"{unhashed_script}</body>")
    path.write_text(html, "utf-8")
    dom = dump_dom(path, tmp_path / "profile")
    page = parse_body(dom)

    accepted_count = np.count_nonzero(vectors[:, 0] / np.linalg.norm(vectors, axis=1) >= 0.5)
    expected_counts = f"keeps {accepted_count} of 300 hits, in 1 of 1 query"
    assert find_texts(page, "span[@id='counts']") == [expected_counts]
    scores = json.loads(page.get("data-visible-scores"))
    assert len(scores["all"]) == 40 and scores["accepted"] + scores["below"] == scores["all"]
    assert min(scores["accepted"]) >= 0.5 > max(scores["below"])
    assert scores["near"] == scores["accepted"][-5:] + scores["below"][:5]
    assert "Only 40 of the 300 hits" in get_text(page) and MARKUP_TEXT in find_texts(page, "dd")
    assert page.get("data-ran") is None and "default-src 'none'" in dom
