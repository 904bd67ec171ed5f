"""Every task accepts every source type, and all of them give the same rows.

Every source has four rows. Rows 0 and 2 are duplicates, and the other pairs are unrelated. The
file format and the encoder of `tests.support.plugins` take part like the built-in ones.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import costheta as ct
from costheta.io.formats import write_table
from tests.support import plugins
from tests.support.public_samples import (
    embed_images,
    make_image,
    parse_csv,
)
from tests.support.public_samples import run_command as run_command

TEXTS = ["steel kettle", "hiking boots", "steel kettle", "green tea"]
VECTORS = np.array([[1.0, 0, 0], [0, 1, 0], [2, 0, 0], [0, 0, 1]])
COLORS = ["#ff0000", "#00ff00", "#800000", "#0000ff"]
IMAGE_SEEDS = [0, 1, 0, 2]
ROW_IDS = {"id": ["0", "1", "2", "3"]}
TABLES = {
    "text": pl.DataFrame(ROW_IDS | {"text": TEXTS}),
    "vectors": pl.DataFrame(ROW_IDS | {"vector": VECTORS.tolist()}),
    "images": pl.DataFrame(ROW_IDS | {"path": [f"images/files/{row}.png" for row in range(4)]}),
    "color": pl.DataFrame(ROW_IDS | {"text": COLORS}),
    "events": pl.DataFrame({"user": ["u1", "u1", "u2", "u3"], "item": ["a", "b", "a", "c"]}),
    "scores": pl.DataFrame({"score": [0.9, 0.75, 0.25, 0.1], "label": ["yes", "yes", "no", "no"]}),
}
QUERIES = {
    "text": "steel kettle",
    "vectors": [3.0, 0, 0],
    "images": "query.png",
    "color": "#c00000",
}


class Case(NamedTuple):
    create_source: Any  # an iterator can be read only once
    content: str  # a key of SOURCE_TYPES_BY_CONTENT
    run_command: Any
    output_directory: Path
    source_type: str

    @property
    def source(self):
        return self.create_source()

    @property
    def options(self):
        """The `kind` argument, unless the source determines it."""
        if self.source_type in SELF_DESCRIBING_TYPES:
            return {}
        return {"images": {"kind": "image"}, "color": {"kind": "color"}}.get(self.content, {})

    def run_template(self, template):
        """Run a command with `{source}`, `{options}` and `{output}` filled in; return stdout."""
        options = " ".join(f"--{name} {value}" for name, value in self.options.items())
        output = f"'{self.output_directory}'"
        command_line = template.format(source=self.source, options=options, output=output)
        return self.run_command(command_line)[0]


def write_sources(content, table):
    """Write `table` in every table format, under the directory named `content`."""
    (shards := Path(content, "shards")).mkdir(parents=True)
    table[:1].write_parquet(shards / "part-2.parquet")
    table[1:].write_parquet(shards / "part-10.pq")
    table.write_parquet(f"{content}/table.parquet")
    table.write_ndjson(f"{content}/table.jsonl")
    write_table(table, Path(f"{content}/table.feather"))
    if content == "vectors":
        table = table.with_columns(vector=pl.Series(map(json.dumps, VECTORS.tolist())))
    if content == "images":  # relative to the table, and not to the working directory
        table = table.with_columns(pl.col("path").str.strip_prefix("images/"))
    table.write_csv(f"{content}/table.csv")
    table.write_excel(f"{content}/table.xlsx")


@pytest.fixture(scope="module", autouse=True)
def write_source_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, plugins.register_plugins():
        patch.chdir(tmp_path_factory.mktemp("sources"))
        for directory in ("text/files", "images/files", "vectors/files"):
            Path(directory).mkdir(parents=True)
        for row in range(4):
            Path(f"text/files/{row}.txt").write_text(TEXTS[row], encoding="utf-8")
            make_image(IMAGE_SEEDS[row]).save(f"images/files/{row}.png")
            np.save(f"vectors/files/{row}.npy", VECTORS[row : row + 1])
        np.save("vectors/array.npy", VECTORS)
        sparse.save_npz("vectors/array.npz", sparse.csr_array(VECTORS))
        make_image(0).save("query.png")
        for content, table in TABLES.items():
            write_sources(content, table)
            kind = {"images": "image", "color": "color"}.get(content)
            ct.Collection(table, on=table.columns[1], kind=kind).save(f"{content}/saved")
        yield


def make_dask_array(content):
    return pytest.importorskip("dask.array").from_array(VECTORS, chunks=(2, 3))


def make_dask_frame(content):
    dask = pytest.importorskip("dask")
    with dask.config.set({"dataframe.convert-string": False}):
        frame = SOURCE_TYPES["pandas"](content)
        return pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=2)


def make_list(content):
    paths = [Path(f"images/files/{row}.png") for row in range(4)]
    return {"text": TEXTS, "vectors": VECTORS.tolist(), "images": paths, "color": COLORS}[content]


# A string is a path under the directory of the content. A function builds an object in memory.
SOURCE_TYPES = {
    "csv": "table.csv",
    "jsonl": "table.jsonl",
    "parquet": "table.parquet",
    "workbook": "table.xlsx",
    "parquet_directory": "shards",
    "parquet_glob": "shards/part-*",
    "registered_format": "table.feather",
    "npz": "array.npz",
    "npy": "array.npy",
    "npy_glob": "files/*.npy",
    "directory": "files",
    "saved": "saved",
    "collection": lambda content: ct.Collection.open(f"{content}/saved"),
    "polars": TABLES.get,
    "pandas": lambda content: pd.DataFrame(TABLES[content].to_dict(as_series=False)),
    "arrow": lambda content: pa.table(TABLES[content].to_dict(as_series=False)),
    "lazy": lambda content: TABLES[content].lazy(),
    "frame_list": lambda content: [TABLES[content][:1], TABLES[content][1:]],
    "frame_iterator": lambda content: TABLES[content].iter_slices(3),
    "record_batches": lambda content: SOURCE_TYPES["arrow"](content).to_reader(3),
    "dask_frame": make_dask_frame,
    "sparse": lambda content: sparse.csr_array(VECTORS),
    "array": lambda content: np.array(make_list(content)),
    "tensor": lambda content: pytest.importorskip("torch").tensor(VECTORS),
    "dask": make_dask_array,
    "list": make_list,
}
SELF_DESCRIBING_TYPES = {"saved", "collection", "directory"}
MATRIX_TYPES = {"npy", "npy_glob", "npz", "sparse", "tensor", "dask"}
TABLE_TYPES = set(SOURCE_TYPES) - MATRIX_TYPES - {"directory", "array", "list"}
SOURCE_TYPES_BY_CONTENT = {
    "text": TABLE_TYPES | {"directory", "array", "list"},
    "vectors": set(SOURCE_TYPES),
    "images": {"csv", "parquet_directory", "pandas", "saved", "collection", "directory", "list"},
    "color": {"csv", "registered_format", "polars", "saved", "list"},
    "events": TABLE_TYPES,
    "scores": TABLE_TYPES,
}


def get_column(table, name):
    """Return a column of a Polars, pandas or Arrow frame, or of a parsed CSV, as a list."""
    return table[name].to_pylist() if isinstance(table, pa.Table) else list(table[name])


def get_integers(table, name):
    return [int(cell) for cell in get_column(table, name)]


def get_row_ids(table):
    """Return the source row of each result row, from whichever column identifies it."""
    names = table.column_names if isinstance(table, pa.Table) else getattr(table, "columns", table)
    name = next((name for name in ("id", "row", "path") if name in names), None)
    if name is None:  # equal texts are hits in order of their rows
        cells = get_column(table, "text")
        candidates = TEXTS if cells[0] in TEXTS else COLORS
        return [candidates.index(cell, index) for index, cell in enumerate(cells)]
    return [int(Path(str(cell)).stem) for cell in get_column(table, name)]


def get_partition(labels):
    """Return the first row with each row's label, which does not depend on the label values."""
    labels = list(labels)
    return [labels.index(label) for label in labels]


def get_pairs(matches):
    return list(zip(matches.left.tolist(), matches.right.tolist(), strict=True))


def search_collection(collection, case):
    return get_row_ids(collection.search(QUERIES[case.content], min_score=0.5))


def call_collection(case):
    return search_collection(ct.Collection(case.source, **case.options), case)


def call_create(case):
    collection = ct.Collection.create(case.output_directory, case.source, **case.options)
    return search_collection(collection, case)


def create_empty_collection(case):
    """Save a collection without rows, whose searched column is that of `case.source`."""
    table = TABLES[case.content].drop("id").clear()
    kind = {"images": "image", "color": "color"}.get(case.content)
    return ct.Collection.create(case.output_directory, table, on=table.columns, kind=kind)


def call_upsert(case):
    collection = create_empty_collection(case)
    collection.upsert(case.source)
    return search_collection(collection, case)


def call_match(case):
    result = ct.match(case.source, case.source, min_score=0.95, **case.options)
    return get_integers(result, "right_row")


def call_dedupe(case):
    return get_partition(get_column(ct.dedupe(case.source, **case.options), "group"))


def call_dedupe_against(case):
    result = ct.dedupe(make_list(case.content), against=case.source, **case.options)
    return get_partition(get_column(result, "existing_row"))


def call_cluster(case):
    return get_partition(get_column(ct.cluster(case.source, k=3, **case.options), "cluster"))


def call_identify(case):
    model = embed_images if case.content == "images" else None
    kind = case.content if case.content in ("text", "color") else None
    result = ct.identify(
        case.source, case.source, labels=list("abac"), min_score=0.95, model=model, kind=kind
    )
    return get_integers(result.table, "gallery_row")


def call_search(case):
    return ct.search(case.source, case.source, k=1).right.tolist()


def call_index(case):
    return ct.Index(case.source).search(QUERIES["vectors"], min_score=0.95).right.tolist()


def call_neighbors(case):
    return get_pairs(ct.neighbors(case.source, min_score=0.95))


def call_pairs(case):
    return get_pairs(ct.pairs(case.source))


def call_iter_pairs(case):
    return [pair for matches in ct.iter_pairs(case.source) for pair in get_pairs(matches)]


def call_groups(case):
    return ct.groups(case.source).tolist()


def read_written_pairs(case):
    return pl.read_parquet(case.output_directory / "*.parquet")["left", "right"].rows()


def call_write_pairs(case):
    ct.write_pairs(case.output_directory, case.source)
    return read_written_pairs(case)


def call_recommender(case):
    return get_column(ct.Recommender(case.source).recommend("u2"), "item")


def call_calibrate(case):
    return ct.calibrate(case.source, "label").threshold


def run_search(case):
    query = "3,0,0" if case.content == "vectors" else QUERIES[case.content]
    stdout = case.run_template(f"search {{source}} '{query}' {{options}} --min-score 0.5")
    return get_row_ids(parse_csv(stdout))


def run_search_queries(case):
    stdout = case.run_template(f"search {case.content}/saved --queries {{source}} -k 1")
    return get_row_ids(parse_csv(stdout))


def run_index(case):
    case.run_template("index {source} {options} -o {output}")
    return search_collection(ct.Collection.open(case.output_directory), case)


def run_add(case):
    create_empty_collection(case)
    case.run_template("add {output} {source}")
    return search_collection(ct.Collection.open(case.output_directory), case)


def run_match(case):
    stdout = case.run_template("match {source} {source} {options} --min-score 0.95")
    return get_integers(parse_csv(stdout), "right_row")


def run_dedupe(case):
    return get_partition(parse_csv(case.run_template("dedupe {source} {options}"))["group"])


def run_cluster(case):
    return get_partition(parse_csv(case.run_template("cluster {source} {options} -k 3"))["cluster"])


def run_pairs(case):
    case.run_template("pairs {source} -o {output}")
    return read_written_pairs(case)


def run_identify(case):
    kind = "" if case.content == "vectors" else f"--kind {case.content}"
    gallery = f"{case.content}/table.csv"
    stdout = case.run_template(f"identify {gallery} {{source}} {kind} --labels id --min-score 0.95")
    return get_integers(parse_csv(stdout), "gallery_row")


def run_recommend(case):
    return parse_csv(case.run_template("recommend {source} --for u2"))["item"]


def run_calibrate(case):
    return float(parse_csv(case.run_template("calibrate {source}"))["value"][0])


RECORDS = ("text", "vectors", "images", "color")
DUPLICATE_ROWS, FIRST_DUPLICATES = [0, 2], [0, 1, 0, 3]

# The contents that each task works on, and its expected result.
TASKS = {
    call_collection: (RECORDS, DUPLICATE_ROWS),
    call_create: (RECORDS, DUPLICATE_ROWS),
    call_upsert: (RECORDS, DUPLICATE_ROWS),
    call_match: (RECORDS, FIRST_DUPLICATES),
    call_dedupe: (RECORDS, FIRST_DUPLICATES),
    call_dedupe_against: (RECORDS, FIRST_DUPLICATES),
    call_cluster: (RECORDS, FIRST_DUPLICATES),
    call_identify: (RECORDS, FIRST_DUPLICATES),
    call_search: (["vectors"], FIRST_DUPLICATES),
    call_index: (["vectors"], DUPLICATE_ROWS),
    call_neighbors: (["vectors"], [(0, 2), (2, 0)]),
    call_pairs: (["vectors"], [(0, 2)]),
    call_iter_pairs: (["vectors"], [(0, 2)]),
    call_groups: (["vectors"], FIRST_DUPLICATES),
    call_write_pairs: (["vectors"], [(0, 2)]),
    call_recommender: (["events"], ["b"]),
    call_calibrate: (["scores"], 0.5),
    run_search: (RECORDS, DUPLICATE_ROWS),
    run_search_queries: (RECORDS, FIRST_DUPLICATES),
    run_index: (RECORDS, DUPLICATE_ROWS),
    run_add: (RECORDS, DUPLICATE_ROWS),
    run_match: (RECORDS, FIRST_DUPLICATES),
    run_dedupe: (RECORDS, FIRST_DUPLICATES),
    run_cluster: (RECORDS, FIRST_DUPLICATES),
    run_pairs: (["vectors"], [(0, 2)]),
    run_identify: (["vectors", "text", "color"], FIRST_DUPLICATES),
    run_recommend: (["events"], ["b"]),
    run_calibrate: (["scores"], 0.5),
}


def is_command(task):
    return task.__name__.startswith("run_")


@pytest.mark.parametrize(
    ("task", "content", "source_type"),
    [
        (task, content, source_type)
        for task, (contents, _) in TASKS.items()
        for content in contents
        for source_type in sorted(SOURCE_TYPES_BY_CONTENT[content])
        if isinstance(SOURCE_TYPES[source_type], str) or not is_command(task)
    ],
)
def test_task_returns_expected_rows_for_every_source_type(
    task, content, source_type, run_command, tmp_path
):
    def create_source():
        source = SOURCE_TYPES[source_type]
        return f"{content}/{source}" if isinstance(source, str) else source(content)

    case = Case(create_source, content, run_command, tmp_path / "output", source_type)
    assert task(case) == TASKS[task][1]


def test_explain_and_compare_use_registered_encoder(run_command):
    assert ct.explain("#030400", "#020000", kind="color").cosine == pytest.approx(0.6)
    assert float(run_command("compare '#030400' '#020000' --kind color")[0]) == pytest.approx(0.6)


def test_command_writes_registered_format(run_command, tmp_path):
    run_command(f"dedupe vectors/table.parquet -o '{tmp_path / 'groups.feather'}'")
    result = pl.read_ipc(tmp_path / "groups.feather")
    assert result["vector", "group"].rows() == list(
        zip(VECTORS.tolist(), FIRST_DUPLICATES, strict=True)
    )
