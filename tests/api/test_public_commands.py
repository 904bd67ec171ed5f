"""The released commands, with their arguments, options, defaults and result columns.

Scripts depend on these literals, so add entries as the commands grow, but do not change or remove
any. Most defaults are tested by their effect, so it does not matter which layer supplies them.
"""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import costheta as ct
from tests.support.public_samples import (
    ITEMS,
    RATINGS,
    RELEASED_COLUMNS,
    CommandError,
    ignore_model_import_warnings,
    make_image,
    make_scene,
    parse_csv,
)
from tests.support.public_samples import image_model as image_model
from tests.support.public_samples import run_command as run_command

# A name in brackets is an optional argument. An option that ends in "=" takes a value.
USAGES = {
    "compare": (
        "A B --model= --kind= --weighting= --ngrams= --language= --stop-words= --text --on-zero= "
        "--explain --plot="
    ),
    "search": (
        "SOURCE [QUERY] --queries= --like= --on= --id= --where= -k= --min-score= --model= "
        "--meaning= --kind= --language= --stop-words= --typos --no-typos --explain --metric= "
        "--on-zero= --query-column= --encoding= -o= --output= --device= --scheduler= --threads="
    ),
    "match": (
        "LEFT RIGHT --on= --right-on= -k= --min-score= --one-to-one --block= --right-block= "
        "--same-numbers --keep-unmatched --explain --model= --kind= --on-zero= --encoding= -o= "
        "--output= --device= --scheduler= --threads="
    ),
    "dedupe": (
        "SOURCE --on= --min-score= --keep= --kept-only --chain --block= --same-numbers --against= "
        "--against-on= --model= --kind= --on-zero= --encoding= -o= --output= --device= "
        "--scheduler= --threads="
    ),
    "pairs": "SHARDS [OTHER] -o= --output= --on= --min-score= --on-zero= --scheduler= --threads=",
    "cluster": (
        "SOURCE --on= -k= --seed= --label-on= --language= --stop-words= --model= --kind= "
        "--on-zero= --encoding= -o= --output= --threads="
    ),
    "calibrate": (
        "FILE --label= --score= --precision= --false-match-rate= --min-score= --confidence= "
        "--curve --encoding= -o= --output="
    ),
    "identify": (
        "GALLERY PROBES --labels= --on= --false-match-rate= --min-score= --model= --faces "
        "--on-zero= --encoding= -o= --output= --threads="
    ),
    "locate": (
        "TEMPLATE SCENE -k= --min-score= --min-size= --model= --heat-map= -o= --output= --threads="
    ),
    "recommend": (
        "SOURCE --for= --basket= --like= --like-user= --all-items --evaluate -k= --where= "
        "--explain --predict --popular --user= --item= --rating= --time= --scale= --items= "
        "--item-id= --method= --weighting= --neighbors= --shrinkage= --save= --replace "
        "--encoding= -o= --output= --threads="
    ),
    "index": (
        "SOURCE -o= --output= --on= --id= --model= --kind= --language= --stop-words= --on-zero= "
        "--replace --encoding= --threads="
    ),
    "add": "DIR SOURCE --model= --encoding= --threads=",
    "remove": "DIR [ID] --ids= --missing-ok --encoding=",
    "compact": "DIR --threads=",
    "info": "DIR --verify",
}
CHOICES = {
    "compare --weighting": {"tfidf", "count"},
    "search --metric": {"cosine", "dot"},
    "recommend --method": {"item", "user"},
    "recommend --weighting": {"liking", "centred", "plain"},
} | {
    f"{command} {option}": values
    for option, values in {
        "--kind": {"text", "image"},
        "--on-zero": {"raise", "skip", "zero"},
    }.items()
    for command, usage in USAGES.items()
    if f"{option}=" in usage.split()
}

RECOMMEND_COMMAND = "recommend ratings.csv --items items.csv"
LOCATE_COMMAND = "locate images/0.png scene.png --min-size 60"
COMMANDS_BY_RESULT = {
    "search": "search items.csv kettle",
    "search explain": "search items.csv kettle --explain",
    "search name collision": "search scored_items.csv kettle",
    "search queries": "search items.csv --queries questions.csv",
    "search vectors": "search zero.npy 1,0 --on-zero skip",
    "search images": "search images images/0.png",
    "search text directory": "search notes kettle",
    "similar": "search items.csv --id sku --like k1",
    "similar explain": "search items.csv --id sku --like k1 --explain",
    "match": "match items.csv items.csv --on title",
    "match explain": "match items.csv items.csv --on title --explain",
    "match explain cosine": "match items.csv items.csv --on title --explain --scoring cosine",
    "match vectors": "match random.npy random.npy",
    "dedupe": "dedupe items.csv",
    "dedupe kept_only": "dedupe items.csv --kept-only",
    "dedupe against table": "dedupe items.csv --on title --against items.csv",
    "dedupe against collection": "dedupe items.csv --on title --against saved",
    "dedupe vectors": "dedupe random.npy",
    "dedupe images": "dedupe images",
    "cluster": "cluster items.csv -k 2",
    "calibrate": "calibrate labeled.csv",
    "calibrate curve": "calibrate labeled.csv --curve",
    "identify vectors": "identify gallery.parquet random.npy",
    "recommend": f"{RECOMMEND_COMMAND} --for u1",
    "recommend options": f"{RECOMMEND_COMMAND} --for u1 --explain --predict --popular",
    "for_items": f"{RECOMMEND_COMMAND} --basket k1",
    "for_items explain": f"{RECOMMEND_COMMAND} --basket k1 --explain",
    "similar_items": f"{RECOMMEND_COMMAND} --like k1",
    "similar_items all": f"{RECOMMEND_COMMAND} --all-items",
    "similar_users": f"{RECOMMEND_COMMAND} --like-user u1",
    "evaluate": f"{RECOMMEND_COMMAND} --evaluate",
}
# A command, an option with its default value, and the same option with a value that differs.
DEFAULTS = [
    ("compare 'red kettles' kettle", "--weighting tfidf", "--weighting count"),
    ("compare 'the kettles' kettle", "--language english", "--language none"),
    ("search items.csv 'black booting' --no-typos", "--language english", "--language none"),
    ("search items.csv kettel", "--typos", "--no-typos"),
    ("search random.npy --queries random.npy", "-k 10", "-k 11"),
    ("search random.npy --queries random.npy", "--metric cosine", "--metric dot"),
    ("match items.csv items.csv --on title", "-k 1", "-k 2"),
    (
        "match items.csv items.csv --on title --scoring cosine",
        "--min-score 0.5",
        "--min-score 0.51",
    ),
    (
        "match items.csv items.csv --on sku,title --scoring cosine",
        "--min-score 0.6",
        "--min-score 0.61",
    ),
    ("match items.csv items.csv --on title", "--scoring auto", "--scoring cosine"),
    ("dedupe items.csv --scoring cosine", "--min-score 0.75", "--min-score 0.76"),
    ("dedupe items.csv", "--scoring auto", "--scoring cosine"),
    ("dedupe random.npy", "--min-score 0.9", "--min-score 0.91"),
    ("dedupe images", "--min-score 0.9", "--min-score 0.91"),
    ("dedupe items.csv --on title --min-score 0.5", "--keep first", "--keep last"),
    ("cluster random.npy -k 7", "--seed 0", "--seed 1"),
    ("cluster items.csv --on title -k 3", "--language english", "--language none"),
    ("calibrate labeled.csv", "--label label", "--label other_label"),
    ("calibrate labeled.csv", "--score score", "--score other_score"),
    ("calibrate labeled.csv", "--confidence 0.95", "--confidence 0.96"),
    ("identify gallery.parquet random.npy", "--false-match-rate 0.01", "--false-match-rate 0.02"),
    ("recommend events.csv --all-items", "-k 10", "-k 11"),
    ("recommend events.csv --for b -k 40", "--neighbors 30", "--neighbors 31"),
    (RECOMMEND_COMMAND, "--shrinkage 20", "--shrinkage 21"),
    (RECOMMEND_COMMAND, "--method item", "--method user"),
    (RECOMMEND_COMMAND, "--weighting liking", "--weighting plain"),
]


@pytest.fixture(scope="module", autouse=True)
def write_input_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("commands"))
        ITEMS.write_csv("items.csv")
        ITEMS.with_columns(score=1).write_csv("scored_items.csv")
        RATINGS.write_csv("ratings.csv")
        ct.Collection(ITEMS, on="title", id="sku").save("saved")
        pl.DataFrame({"question": ["kettle"], "topic": ["kitchen"]}).write_csv("questions.csv")
        pl.DataFrame({"user": ["a"] * 40 + ["b"], "item": [*range(40), 0]}).write_csv("events.csv")
        labeled_pairs = {"score": [0.9, 0.6, 0.3], "label": [1, 1, 0]}
        labeled_pairs |= {"other_score": [0.9, 0.8, 0.7], "other_label": [1, 0, 0]}
        pl.DataFrame(labeled_pairs).write_csv("labeled.csv")
        vectors = np.random.default_rng(0).normal(size=(40, 8))
        np.save("random.npy", vectors)
        np.save("zero.npy", [[1.0, 0], [0, 0], [0, 1], [1, 1]])
        pl.DataFrame({"label": range(40), "vector": vectors}).write_parquet("gallery.parquet")
        pl.DataFrame({"label": [0, 1], "vector": np.eye(2)}).write_parquet("axes.parquet")
        for directory in ("images", "notes"):
            Path(directory).mkdir()
        for seed in range(2):
            make_image(seed).save(f"images/{seed}.png")
        make_scene().save("scene.png")
        Path("notes/kettle.txt").write_text("Steel kettle", encoding="utf-8")
        yield


def get_help_entries(run_command, command, heading):
    """Return each entry under a heading of the command's help, as one line."""
    section = run_command(f"{command} --help")[0].partition(f"\n{heading}:")[2]
    entries = re.split(r"\n  (?=\S)", section.partition("\n\n")[0])[1:]
    return [" ".join(entry.split()) for entry in entries]


@pytest.mark.parametrize("command", USAGES)
def test_command_parses_released_options(command, run_command):
    options = [word for word in USAGES[command].split() if word[0] == "-"]
    value_options = " ".join(f"{option}1" for option in options if option.endswith("="))
    flags = [option for option in options if not option.endswith("=")]
    # With --help, options are parsed but not validated. A flag comes last, so that it is an error
    # if it has begun to take a value.
    for arguments in [value_options, *flags]:
        assert f"costheta {command}" in run_command(f"{command} --help {arguments}")[0]


@pytest.mark.parametrize("command", USAGES)
def test_command_requires_only_released_arguments(command, run_command):
    expected = [word[0] != "[" for word in USAGES[command].split() if word[0] != "-"]
    arguments = get_help_entries(run_command, command, "Arguments")
    actual = ["[required]" in entry for entry in arguments]
    assert actual[: len(expected)] == expected
    assert not any(actual[len(expected) :])
    options = get_help_entries(run_command, command, "Options")
    required = [entry.split()[0] for entry in options if "required]" in entry]
    assert required == (["-o,"] if command in ("pairs", "index") else [])


@pytest.mark.parametrize("command_and_option", CHOICES)
def test_option_offers_released_choices(command_and_option, run_command):
    command, option = command_and_option.split()
    entries = [entry.split() for entry in get_help_entries(run_command, command, "Options")]
    (choices,) = (words[1] for words in entries if words[0] == option)
    assert CHOICES[command_and_option] <= set(re.findall(r"\w+", choices))


@pytest.mark.parametrize("name", COMMANDS_BY_RESULT)
def test_command_prints_released_columns(name, run_command):
    stdout, _ = run_command(COMMANDS_BY_RESULT[name])
    assert list(parse_csv(stdout)) == RELEASED_COLUMNS[name.removesuffix(" all")].split()


@ignore_model_import_warnings
@pytest.mark.parametrize(
    ("name", "command_line"),
    [("identify images", "identify images images"), ("locate", LOCATE_COMMAND)],
)
def test_command_prints_released_columns_with_model(name, command_line, run_command, image_model):
    stdout, _ = run_command(f"{command_line} --model '{image_model}'")
    assert list(parse_csv(stdout)) == RELEASED_COLUMNS[name].split()


@pytest.mark.parametrize(("command_line", "default", "other"), DEFAULTS)
def test_command_uses_released_default(command_line, default, other, run_command):
    implicit = run_command(command_line)
    assert implicit == run_command(f"{command_line} {default}")
    assert implicit != run_command(f"{command_line} {other}")


@pytest.mark.parametrize(
    ("command", "option", "default"),
    [("locate", "-k", "10"), ("locate", "--min-score", "0.45"), ("search", "--meaning", "0.5")],
)
def test_help_states_released_default_of_model_option(command, option, default, run_command):
    entries = get_help_entries(run_command, command, "Options")
    (entry,) = (entry for entry in entries if entry.split()[0] == option)
    assert re.findall(r"\[default: ([\d.]+)", entry) == [default]


@pytest.mark.parametrize(
    "command_line",
    [
        "compare 0,0 1,0",
        "search zero.npy 1,0",
        "match zero.npy zero.npy",
        "dedupe zero.npy",
        "pairs zero.npy -o zero_pairs",
        "cluster zero.npy -k 2",
        "identify axes.parquet zero.npy --min-score 0.9",
        "index zero.npy -o zero_index",
    ],
)
def test_command_rejects_zero_vector_by_default(command_line, run_command):
    with pytest.raises(CommandError):
        run_command(command_line)
    assert any(run_command(f"{command_line} --on-zero skip"))


@pytest.mark.parametrize(
    ("command_line", "column", "expected"),
    [
        ("search items.csv --id sku --on title --like k1 --like t1", "sku", ["k2", "t2"]),
        ("search items.csv 'kettle tea' --where sku!=k1 --where sku!=t1", "sku", ["k2", "t2"]),
        (f"{RECOMMEND_COMMAND} -k 1 --for u1 --for u2,u3", "user", ["u1", "u2", "u3"]),
        (f"{RECOMMEND_COMMAND} -k 1 --like k1 --like t1,t2", "query", ["k1", "t1", "t2"]),
        (f"{RECOMMEND_COMMAND} -k 1 --like-user u1 --like-user u2,u3", "query", ["u1", "u2", "u3"]),
        (f"{RECOMMEND_COMMAND} --basket k1 --basket k2,t1", "item", ["b1", "t2"]),
    ],
)
def test_command_combines_values_of_repeated_option(command_line, column, expected, run_command):
    assert sorted(parse_csv(run_command(command_line)[0])[column]) == expected


def test_match_takes_left_argument_first(run_command):
    stdout, _ = run_command("match questions.csv items.csv --on question --right-on title")
    assert list(parse_csv(stdout))[-4:] == [
        "left_question",
        "left_topic",
        "right_sku",
        "right_title",
    ]


def test_pairs_writes_released_columns_and_default(run_command, tmp_path):
    np.save("query.npy", [[3.0, 3.0]])
    run_command(f"pairs zero.npy query.npy --on-zero skip -o '{tmp_path}'")
    pairs = pl.read_parquet(tmp_path / "*.parquet")
    assert (pairs.columns, pairs.rows()) == (RELEASED_COLUMNS["pairs"].split(), [(3, 0, 1.0)])
    assert json.loads((tmp_path / "_job.json").read_text("utf-8"))["min_score"] == 0.9


def read_info(run_command, directory):
    lines = run_command(f"info {directory} --verify")[0].splitlines()
    return dict(line.split(": ", 1) for line in lines)


def test_info_reports_index_add_remove_and_compact(run_command):
    ITEMS[:3].write_csv("first_items.csv")
    run_command("index first_items.csv -o changed --on title=2 --id sku")
    run_command("add changed items.csv")
    run_command("remove changed k1 t1")
    run_command("compact changed")
    info = read_info(run_command, "changed")
    expected = {"rows": "3", "on": "title=2", "id": "sku", "stemmer": "english"}
    expected |= {"segments": "1", "deleted rows": "0", "format": "1"}
    assert expected.items() <= info.items()
    assert {"columns", "stop words", "bytes"} <= info.keys()


def test_info_reports_saved_recommender(run_command):
    run_command("recommend ratings.csv --save recommender")
    expected = {"users": "6", "items": "5", "pairs": "18", "rating": "stars", "neighbors": "30"}
    assert expected.items() <= read_info(run_command, "recommender").items()


def test_compare_prints_only_score(run_command):
    assert run_command("compare 3,4 4,3")[0].splitlines() == ["0.96"]
