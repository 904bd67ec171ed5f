"""Tests of pretrained text models, compared with direct use of sentence-transformers."""

import functools
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import costheta as ct
from costheta.models.sentence_transformer import SentenceTransformerRunner
from costheta.models.text import resolve_text_model
from tests.support import oracle
from tests.support.command_runner import create_command_runner, parse_result_table

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
TEXTS = [
    "A kitten sleeps.",
    "Steel kettle, 1.7 l",
    "東京の地図",
    "The bank raised its rates again.",
]
TABLE = pl.DataFrame({"id": range(4), "text": TEXTS})


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")
    monkeypatch.setenv("COSTHETA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module", autouse=True)
def _cache_loaded_models():
    with pytest.MonkeyPatch.context() as patch:
        load_runner = functools.cache(SentenceTransformerRunner.from_source)
        patch.setattr("costheta.models.text._load_runner", load_runner)
        yield


@pytest.fixture(scope="session")
def reference_model():
    return pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM)


@pytest.fixture(scope="session")
def model_directory(reference_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    reference_model.save(str(directory), create_model_card=False)
    return directory


@pytest.fixture
def model_copy(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "model")


@pytest.fixture
def run_command(monkeypatch, capsys):
    return create_command_runner(monkeypatch, capsys)


def embed_texts(model, texts, role):
    return resolve_text_model(model).embed_texts(texts, role)


def update_json_file(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_embed_texts_matches_reference_model_in_any_batch(reference_model, monkeypatch):
    monkeypatch.setenv("COSTHETA_CACHE", "off")
    for model in (MINILM, "all-MiniLM-L6-v2", reference_model):
        vectors = embed_texts(model, [*TEXTS, " \n", TEXTS[0]], "alike")
        assert_close(vectors[:4], reference_model.encode(TEXTS))
        assert not vectors[4].any()
        assert (vectors[5] == vectors[0]).all()
    assert_close(embed_texts(MINILM, TEXTS[:1], "query"), vectors[:1])
    assert embed_texts(MINILM, [""], "query").shape == (1, 384)


def test_embed_texts_accepts_function_returning_tensors_with_gradients():
    import torch

    def compute_tensors(texts):
        return [torch.tensor([len(text), 1.0], requires_grad=True).bfloat16() for text in texts]

    assert embed_texts(compute_tensors, ["a", "bcd"], "alike").tolist() == [[1, 1], [3, 1]]


def test_embed_texts_adds_undeclared_e5_prompts():
    from sentence_transformers import SentenceTransformer

    reference_model = SentenceTransformer(E5)
    assert not any(reference_model.prompts.values())
    for role, prompt in [("query", "query: "), ("document", "passage: "), ("alike", "query: ")]:
        expected = reference_model.encode([prompt + text for text in TEXTS])
        assert_close(embed_texts(E5, TEXTS, role), expected)


def test_collection_search_uses_declared_prompts(reference_model, model_copy):
    prompts = {"query": "Find: ", "passage": "About: "}
    update_json_file(model_copy / "config_sentence_transformers.json", prompts=prompts)
    hits = ct.Collection(TABLE, model=model_copy).search("young cat", meaning=1).sort("id")
    vectors = reference_model.encode(["Find: young cat", *(f"About: {text}" for text in TEXTS)])
    assert_close(hits["score"], oracle.compute_cosines(vectors[:1], vectors[1:])[0])


@pytest.mark.parametrize(
    ("text", "is_split"),
    [
        pytest.param("kettle " * 254, False, id="at limit"),
        pytest.param("kettle " * 255, True, id="above limit"),
        pytest.param("tea pot. " * 150 + "東京" * 200, True, id="uneven token density"),
        pytest.param("a-b" * 300, True, id="no spaces"),
    ],
)
def test_embed_texts_encodes_every_token_of_long_text(reference_model, monkeypatch, text, is_split):
    chunks = []
    encode_chunks = SentenceTransformerRunner._encode_chunks

    def record_chunks(self, batch, *arguments):
        chunks.extend(batch)
        return encode_chunks(self, batch, *arguments)

    monkeypatch.setattr(SentenceTransformerRunner, "_encode_chunks", record_chunks)
    vector = embed_texts(MINILM, [text], "document")[0]
    token_counts = [len(reference_model.tokenizer.tokenize(chunk)) for chunk in chunks]
    assert max(token_counts) <= reference_model.max_seq_length - 2
    assert sorted("".join(chunks)) == sorted(text)
    assert (len(chunks) > 1) == is_split
    assert_close(vector, np.average(reference_model.encode(chunks), axis=0, weights=token_counts))


def test_embed_texts_skips_torch_import_for_cached_texts():
    vectors = embed_texts(MINILM, TEXTS, "alike")
    program = f"""
import sys
from costheta.models.text import resolve_text_model
vectors = resolve_text_model({MINILM!r}).embed_texts({TEXTS!a}, "alike")
print(vectors.tobytes().hex(), "torch" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout.split() == [vectors.tobytes().hex(), "False"], process.stderr


def test_embed_texts_stores_no_text_in_cache(cache_directory):
    embed_texts(MINILM, TEXTS, "alike")
    (cache_path,) = cache_directory.iterdir()
    assert b"kettle" not in cache_path.read_bytes()


def test_collection_open_identifies_model_by_its_vectors(
    reference_model, model_directory, model_copy, tmp_path
):
    saved_path = tmp_path / "saved"
    expected = ct.Collection.create(saved_path, TABLE, id="id", model=model_copy).search("cat")
    for equivalent_model in (None, model_directory, MINILM, reference_model):
        actual = ct.Collection.open(saved_path, model=equivalent_model).search("cat")
        assert_frame_equal(actual, expected, abs_tol=1e-6)
    with pytest.raises(ValueError, match=f"built with .*model, and {E5}@.* returns other vectors"):
        ct.Collection.open(saved_path, model=E5)
    update_json_file(model_copy / "1_Pooling/config.json", pooling_mode="cls")
    with pytest.raises(ValueError, match="its present version returns other vectors"):
        ct.Collection.open(saved_path).search("cat")


def test_embed_texts_rejects_model_with_custom_code(model_copy, tmp_path):
    marker_path = tmp_path / "executed"
    (model_copy / "custom.py").write_text(f"open({str(marker_path)!r}, 'w').close()\n")
    modules = json.loads((model_copy / "modules.json").read_text())
    modules[-1]["type"] = "custom.Module"
    (model_copy / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ValueError, match="code of its own"):
        embed_texts(model_copy, TEXTS, "alike")
    assert not marker_path.exists()


def test_commands_use_model_option_or_saved_model(
    reference_model, run_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    TABLE[:3].write_csv("initial.csv")
    TABLE[3:].write_csv("added.csv")
    query = "interest on loans"
    vectors = reference_model.encode([query, *TEXTS])
    np.save("vectors.npy", vectors[1:])
    cosine = oracle.compute_cosines(vectors[:1], vectors[4:])[0, 0]

    result = run_command("index", "initial.csv", "-o", "saved", "--id", "id", "--model", MINILM)
    assert result.status == 0
    assert run_command("add", "saved", "added.csv").status == 0
    info = run_command("info", "saved").stdout
    assert re.search(rf"model: {MINILM}@\w{{40}}\nwidth: 384\n", info)
    for arguments, expected_score in [
        (["saved"], cosine / 2),
        (["saved", "--meaning", "1"], cosine),
        (["added.csv", "--model", MINILM], cosine / 2),
        (["vectors.npy", "--model", MINILM], cosine),
    ]:
        hits = parse_result_table(run_command("search", *arguments, query), infer_schema=True)
        assert_close(hits["score"][0], expected_score)
    assert_close(float(run_command("compare", query, TEXTS[3], "--model", MINILM).stdout), cosine)
    for arguments in (["search", "saved", "cat"], ["add", "saved", "added.csv"]):
        result = run_command(*arguments, "--model", E5)
        assert result.status == 2
        assert f"built with {MINILM}" in result.stderr
