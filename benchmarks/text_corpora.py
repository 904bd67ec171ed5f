"""The texts that the benchmarks search, and their relevance judgments."""

import csv
import gzip
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class RetrievalDataset:
    name: str
    columns: dict[str, list[str]]
    queries: list[str]
    relevant_rows: list[set[int]]  # row indices, for each query


def sample_texts(texts: list[str], text_count: int) -> list[str]:
    permutation = np.random.default_rng(0).permutation(len(texts))
    return [texts[index] for index in permutation[:text_count]]


def _read_synset_lines(wordnet_directory: Path) -> list[str]:
    paths = [wordnet_directory / f"data.{suffix}" for suffix in ("noun", "verb", "adj", "adv")]
    lines = [line for path in paths for line in path.read_text("latin-1").splitlines()]
    return [line for line in lines if not line.startswith(" ")]  # the license header is indented


def _read_glosses(wordnet_directory: Path) -> list[str]:
    return [line.partition("|")[2] for line in _read_synset_lines(wordnet_directory)]


def read_categories(wordnet_directory: Path) -> list[int]:
    """Return each definition's lexicographer file number: one of 45 categories, such as animals."""
    return [int(line.split(maxsplit=2)[1]) for line in _read_synset_lines(wordnet_directory)]


def read_definitions(wordnet_directory: Path) -> list[str]:
    """Return WordNet's definitions, without their usage examples."""
    glosses = _read_glosses(wordnet_directory)
    return [gloss.partition('"')[0].strip().rstrip(";").strip() for gloss in glosses]


def read_usage_examples(wordnet_directory: Path) -> list[str]:
    glosses = _read_glosses(wordnet_directory)
    return [example for gloss in glosses for example in re.findall('"([^"]+)"', gloss)]


def read_gcide_passages(path: Path) -> list[str]:
    """Return the first 1,010,000 unique ten-word windows, with a stride of four words."""
    words = gzip.decompress(path.read_bytes()).decode("latin-1").split()
    passages = (" ".join(words[start : start + 10]) for start in range(0, len(words), 4))
    return list(dict.fromkeys(passages))[:1_010_000]


def read_place_names(directory: Path, file_name: str = "ascii.txt.gz") -> list[str]:
    return gzip.decompress((directory / file_name).read_bytes()).decode().splitlines()


def generate_name_pairs(place_name_directory: Path, name_count: int) -> list[str]:
    """Return `name_count` names that each consist of two random place names."""
    place_names = read_place_names(place_name_directory)
    index_pairs = np.random.default_rng(0).integers(len(place_names), size=(name_count, 2))
    return [f"{place_names[first]} {place_names[second]}" for first, second in index_pairs]


def _read_cranfield_field(path: Path, field_tag: str) -> list[str]:
    records = re.split(r"^\.I .*\n", path.read_text(), flags=re.M)[1:]
    pattern = re.compile(rf"^\.{field_tag}\s*?\n(.*?)(?=^\.[TABW]\s*?\n|\Z)", re.M | re.S)
    return [" ".join(pattern.findall(record)) for record in records]


def read_cranfield(directory: Path) -> RetrievalDataset:
    queries = _read_cranfield_field(directory / "cran.qry", "W")
    relevant_rows = [set() for _ in queries]
    for line in (directory / "cranqrel").read_text().splitlines():
        # Both numbers are 1-based positions, which for queries differ from the `.I` ids.
        query_number, document_number, grade = map(int, line.split())
        if grade > 0:
            relevant_rows[query_number - 1].add(document_number - 1)
    columns = {
        "title": _read_cranfield_field(directory / "cran.all.1400", "T"),
        "abstract": _read_cranfield_field(directory / "cran.all.1400", "W"),
    }
    return RetrievalDataset("Cranfield", columns, queries, relevant_rows)


def read_abt_buy(directory: Path) -> RetrievalDataset:
    """Return Buy's product names as the queries, and Abt's names and descriptions as the corpus."""
    abt_products, buy_products, true_pairs = (
        list(csv.DictReader((directory / file_name).read_text("cp1252").splitlines()))
        for file_name in ("Abt.csv", "Buy.csv", "abt_buy_perfectMapping.csv")
    )
    row_index_by_id = {product["id"]: index for index, product in enumerate(abt_products)}
    relevant_rows_by_id = {product["id"]: set() for product in buy_products}
    for pair in true_pairs:
        relevant_rows_by_id[pair["idBuy"]].add(row_index_by_id[pair["idAbt"]])
    columns = {
        name: [product[name] for product in abt_products] for name in ("name", "description")
    }
    queries = [product["name"] for product in buy_products]
    return RetrievalDataset("Abt-Buy", columns, queries, list(relevant_rows_by_id.values()))


def iter_retrieval_datasets(cranfield_directory: Path | None, abt_buy_directory: Path | None):
    if cranfield_directory:
        yield read_cranfield(cranfield_directory)
    if abt_buy_directory:
        yield read_abt_buy(abt_buy_directory)
