"""Tests of the on-disk embedding cache."""

import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import costheta as ct
from costheta.models import cache
from costheta.models.text import resolve_text_model


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("COSTHETA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compute_vectors(items):
    return np.sin(np.outer(items, np.arange(1, 9))).astype(np.float32)


def embed_items(items, model_key="model", interrupt_item=None):
    """Embed the integers `items`, assert that the vectors are correct, and return cache misses."""
    items = list(items)
    cache_misses = []

    def embed_batch(indices):
        batch = [items[i] for i in indices]
        if interrupt_item in batch:
            raise KeyboardInterrupt
        cache_misses.extend(batch)
        return compute_vectors(batch)

    digests = [b"%d" % item for item in items]
    actual = cache.embed_with_cache(model_key, digests, embed_batch, batch_size=4, on_progress=None)
    np.testing.assert_array_equal(actual, compute_vectors(items))
    return cache_misses


def test_embed_with_cache_computes_only_uncached_items():
    assert embed_items([3, 1, 3, 2, 1]) == [3, 1, 2]
    assert embed_items([2, 9, 3, 9]) == [9]
    assert embed_items([2], model_key="another model") == [2]
    assert embed_items(range(2000)) == [0, *range(4, 9), *range(10, 2000)]
    assert embed_items(range(2000)) == []


def test_embed_with_cache_keeps_completed_batches_after_interrupt():
    with pytest.raises(KeyboardInterrupt):
        embed_items(range(20), interrupt_item=10)
    assert embed_items(range(20)) == list(range(8, 20))


def test_embed_with_cache_stores_nothing_without_model_key(tmp_path):
    assert embed_items([1, 1], model_key=None) == embed_items([1], model_key=None) == [1]
    assert not list(tmp_path.iterdir())


def test_embed_with_cache_stores_nothing_when_disabled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COSTHETA_CACHE", "off")
    assert embed_items([1]) == embed_items([1]) == [1]
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs Unix permissions")
def test_embed_with_cache_restricts_permissions_to_owner(cache_directory):
    embed_items([1])
    paths = [cache_directory, *cache_directory.iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600]


def test_embed_with_cache_only_warns_with_unwritable_directory(cache_directory, caplog):
    cache_directory.write_text("not a directory")
    assert embed_items(range(9)) == embed_items(range(9)) == list(range(9))
    assert len(caplog.records) == 2
    assert "COSTHETA_CACHE" in caplog.text
    assert cache_directory.read_text() == "not a directory"


def test_embed_with_cache_only_warns_with_full_disk(monkeypatch, caplog):
    monkeypatch.setattr(cache, "_SETUP_SCRIPT", cache._SETUP_SCRIPT + "PRAGMA max_page_count = 4;")
    assert embed_items(range(1500)) == list(range(1500))
    assert len(caplog.records) == 1
    assert "full" in caplog.text
    assert 0 < len(embed_items(range(1500))) < 1500


def test_embed_with_cache_recomputes_corrupt_row(cache_directory):
    embed_items(range(9))
    (path,) = cache_directory.iterdir()
    valid_blob, corrupt_blob = compute_vectors([5]).tobytes(), compute_vectors([50]).tobytes()
    path.write_bytes(path.read_bytes().replace(valid_blob, corrupt_blob))
    assert embed_items(range(9)) == [5]
    assert embed_items(range(9)) == []


def test_embed_with_cache_recreates_corrupt_database(cache_directory):
    embed_items(range(9))
    (path,) = cache_directory.iterdir()
    path.write_bytes(b"not a database" * 99)
    assert embed_items(range(9)) == embed_items(range(9)) == list(range(9))
    assert embed_items(range(9)) == []


def test_embed_with_cache_evicts_oldest_rows_above_size_limit(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES_PER_MODEL", compute_vectors(range(6)).nbytes)
    embed_items(range(10))
    assert embed_items(range(10)) == [0, 1, 2, 3]


def test_embed_with_cache_supports_concurrent_writers(caplog):
    item_ranges = [range(start, start + 200) for start in range(0, 400, 100)]
    with ThreadPoolExecutor(4) as executor:  # each has its own connection, as a process would
        list(executor.map(embed_items, item_ranges))
    assert embed_items(range(500)) == []
    assert not caplog.records


def test_resolve_text_model_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"costheta\[models\]"):
        resolve_text_model("sentence-transformers/all-MiniLM-L6-v2")


def test_text_cache_file_names_are_unchanged(cache_directory, tmp_path, monkeypatch):
    """A different name would silently discard the embeddings that users have cached."""
    model_directory = tmp_path / "model"
    model_directory.mkdir()
    (model_directory / "config.json").write_bytes(b"{}")
    runner = SimpleNamespace(embed_texts=lambda texts, _: compute_vectors(np.ones(len(texts))))
    monkeypatch.setattr("costheta.models.text._load_runner", lambda _: runner)
    ct.dedupe(["kettle"], model=model_directory)
    ct.Collection(pl.DataFrame({"title": ["kettle"]}), model=model_directory).search("kettle")
    assert sorted(path.name for path in cache_directory.iterdir()) == [
        "embeddings-1469d5d35b2efee288d3f3b98718b4dd.sqlite",
        "embeddings-2d2489309bd40d272340ec15a195a88e.sqlite",
        "embeddings-c0eddc14b66444438a742154edd40727.sqlite",
    ]
