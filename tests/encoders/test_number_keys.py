"""The numbers of texts, and their effect on `match`."""

import random

import polars as pl
import pytest

import costheta as ct
from costheta.encoders.text.numbers import extract_numbers


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("Fund II", "Fund III", True),
        ("Fund I", "Fund V", True),
        ("Growth Fund", "Growth Fund II", True),
        ("Galaxy S21", "Galaxy S22", True),
        ("First Street Bank", "Second Street Bank", True),
        ("Cable 1.5 m", "Cable 15 m", True),
        ("Flat 14A", "Flat 14C", True),
        ("Flat 2, 14 Alder Road", "Flat 14, 2 Alder Road", True),
        ("Balance -500", "Balance 500", True),
        ("Growth Fund II", "Growth Fund 2", False),
        ("Growth Fund II (Fund 2)", "Growth Fund 2", False),
        ("First Street Bank", "1st Street Bank", False),
        ("Timber 2 x 4", "Timber 2x4", False),
        ("Sony A/V Selector", "Sony Selector", False),
        ("Cotton V-neck shirt", "Cotton shirt", False),
        ("Phase I/II trial", "Phase II trial", True),
        ("Agent 007", "Agent 7", False),
        ("John V. Smith", "John Smith", False),
        ("Philips B.V.", "Philips BV", False),
    ],
)
def test_match_detects_number_mismatch(left, right, expected):
    assert ct.match([left], [right], min_score=0.3)["numbers_differ"].to_list() == [expected]
    assert ct.match([left], [right], min_score=0, same_numbers=True).is_empty() == expected


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("Harbour Fund \N{ARABIC-INDIC DIGIT TWO}", "Harbour Fund 2", False),
        ("Harbour Fund \N{DEVANAGARI DIGIT THREE}", "Harbour Fund II", True),
        ("harbour_fund_ii", "harbour_fund_iii", True),
        ("海港成長基金II期", "海港成長基金III期", True),
        ("I'm Hungry Cafe", "Im Hungry Cafe", False),
    ],
)
def test_match_detects_number_mismatch_in_any_script(left, right, expected):
    assert ct.match([left], [right], min_score=0)["numbers_differ"].to_list() == [expected]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Flat 14A", "Flat 14 A", "Flat 14-a, Leeds", "014A Alder Road"], ["14a"]),
        (["256GB", "256 GB", "256-gb"], ["256"]),
        (["1st", "First", "Part I"], ["1"]),
        (["1,500 m", "1500m", "1500.0 metres", "1,500meter"], ["1500m"]),
        (["12 V", "12V", "12-volt"], ["12v"]),
        (["12 N Main St", "12 N. Main St", "12 North Main St", "12 O'Neill Road"], ["12"]),
        (["2 T-shirts", "2 A/V cables"], ["2"]),
        (["-500", "Balance (-500.00)", "-$500", "$-500", "Net \N{MINUS SIGN}500"], ["-500"]),
        (["KT-500", "Sony - 500", "Sony--500", "+500", "東京-500"], ["500"]),
        (["10-12", "10 - 12", "10\N{EN DASH}12", "10\N{MINUS SIGN}12"], ["10", "12"]),
        (["2x4x8", "2 x 4 x 8", "two IV 8th"], ["2", "4", "8"]),
        (["", "Vivid Stone", "i-Phone", "V-Taxi"], []),
    ],
)
def test_extract_numbers_returns_canonical_form(texts, expected):
    assert extract_numbers(pl.Series(texts)).to_list() == [expected] * len(texts)


@pytest.mark.parametrize("text_count", [0, 1, 300])
def test_extract_numbers_recovers_generated_numbers_in_order(text_count):
    generator = random.Random(text_count)
    texts, expected = [None], [None]
    for _ in range(text_count):
        words, numbers = ["Élan"], []
        for _ in range(generator.randrange(4)):
            value = generator.randint(-(10**7), 10**7) // 10 ** generator.randrange(7)
            suffix = generator.choice(["", "a", "c"])
            digits = format(value, generator.choice(["", ",", "09"]))
            words += [digits + generator.choice(["", " "]) + suffix.upper(), "Road"]
            numbers.append(f"{value}{suffix}")
        texts.append(" ".join(words))
        expected.append(numbers)
    assert extract_numbers(pl.Series(texts, dtype=pl.String)).to_list() == expected
