"""Generated data, models and fixtures for the tests that use only the public API."""

import csv
import io
import json
import shlex

import numpy as np
import polars as pl
import pytest
from PIL import Image

from tests.support.command_runner import create_command_runner

ITEMS = pl.DataFrame(
    {
        "sku": ["k1", "k2", "b1", "t1", "t2"],
        "title": ["Steel kettle", "Steel kettles", "Hiking boots", "Green tea", "Black tea"],
    }
)
RATINGS = pl.DataFrame(
    [
        (f"u{user + 1}", ITEMS["sku"][(user + offset) % 5], 5 - offset)
        for user in range(6)
        for offset in range(3)
    ],
    schema=["customer", "sku", "stars"],
    orient="row",
)

_MATCH_SOURCE_COLUMNS = "left_sku left_title right_sku right_title"
_IDENTIFY_COLUMNS = "probe status label score nearest gallery_row"
_EXPLANATION_COLUMNS = "because because_title because_score"
# The released columns of each result, in Python and from the command. Do not change an entry.
RELEASED_COLUMNS = {
    "search": "query rank score sku title",
    "search explain": "query rank score why sku title",
    "search name collision": "query rank ct_score sku title score",
    "search queries": "query query_text query_topic rank score sku title",
    "search vectors": "query rank row score",
    "search images": "query rank score path",
    "search text directory": "query rank score path text",
    "similar": "query rank score sku title",
    "similar explain": "query rank score why sku title",
    "match": f"left_row right_row score margin numbers_differ {_MATCH_SOURCE_COLUMNS}",
    "match explain": (
        f"left_row right_row score margin numbers_differ why score_title {_MATCH_SOURCE_COLUMNS}"
    ),
    "match explain cosine": (
        f"left_row right_row score margin numbers_differ why {_MATCH_SOURCE_COLUMNS}"
    ),
    "match vectors": "left_row right_row score margin",
    "dedupe": "sku title group score keep",
    "dedupe kept_only": "sku title group score keep",
    "dedupe against table": "sku title group score keep existing_row",
    "dedupe against collection": "sku title group score keep existing_row existing_id",
    "dedupe vectors": "row group score keep",
    "dedupe images": "path group score keep",
    "cluster": "sku title cluster score label",
    "calibrate": "measure value low high",
    "calibrate curve": "threshold precision recall f1 false_match_rate miss_rate",
    "identify vectors": _IDENTIFY_COLUMNS,
    "identify images": f"{_IDENTIFY_COLUMNS} gallery_path path",
    "identify faces": f"{_IDENTIFY_COLUMNS} left top right bottom gallery_path path",
    "locate": "rank score left top right bottom",
    "recommend": "user item rank score title",
    "recommend options": f"user item rank score predicted popular {_EXPLANATION_COLUMNS} title",
    "for_items": "item rank score title",
    "for_items explain": f"item rank score {_EXPLANATION_COLUMNS} title",
    "similar_items": "query item rank score title",
    "similar_users": "query user rank score",
    "predict": "user item predicted title",
    "evaluate": "model ndcg recall coverage users",
    "pairs": "left right score",
}

# Third-party modules raise these when transformers is imported.
ignore_model_import_warnings = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


class CommandError(Exception):
    """The command exited with status 2, which it uses for invalid input."""


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs a command line and returns its stdout and stderr."""
    run_arguments = create_command_runner(monkeypatch, capsys)

    def run_command_line(command_line):
        status, stdout, stderr = run_arguments(*shlex.split(command_line))
        if status == 2:
            raise CommandError(stderr)
        assert status == 0, stderr
        return stdout, stderr

    return run_command_line


@pytest.fixture
def image_model(tmp_path):
    """Return the directory of a ViT with random weights, for uses that need a model by name."""
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    directory = tmp_path / "image-model"
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=1,
        intermediate_size=8,
        image_size=32,
        patch_size=8,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.ViTModel(config).save_pretrained(directory)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor), encoding="utf-8")
    return directory


def parse_csv(text):
    """Return a dict from each column name, in order, to its cells as strings."""
    header, *rows = csv.reader(io.StringIO(text))
    return {name: [row[index] for row in rows] for index, name in enumerate(header)}


def make_image(seed, size=(96, 96)):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def make_scene():
    """Return an image with a copy of `make_image(0)` in the box (48, 16, 112, 80)."""
    scene = make_image(9, (128, 96))
    scene.paste(make_image(0, (64, 64)), (48, 16))
    return scene


def embed_images(images):
    return np.array([np.ravel(image.resize((6, 6))) - 127.5 for image in images])
