"""Calls with tagged arguments, through the real masks and parser, with jsonschema as judge."""

import json
from collections import Counter
from random import Random

import pytest
from call_formats import UNTYPED, block
from jsonschema import Draft202012Validator
from random_schemas import random_schema, random_value

FORMATS = [*UNTYPED, "kimi_k3"]


def verdicts(probe, format, schema, values):
    texts = [block(format, ("f", json.dumps({"a": value}))) for value in values]
    answer = probe({"properties": {"a": schema}, "required": ["a"]}, texts, format=format)
    return answer.get("texts", [])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("keywords", "allowed", "barred"),
    [
        ({}, ["", "7", "null", "\n a\n\n", 'if (a<b) "c" > d.</p>', "</arg_", "</param"], []),
        ({"minLength": 1}, ["\n", "<p>"], [""]),
        ({"maxLength": 3}, ["", "a>b", "<a>", "a\n\n"], ["abcd", "abc<"]),
        (
            {"minLength": 4, "maxLength": 100},
            ["a" * 100, "<b>c</b>", "a\n" * 50],
            ["abc", "a" * 101],
        ),
        ({"pattern": "^<[a-z]+>$"}, ["<a>", "<parameter>"], ["<a", "<a>\n\n"]),
        ({"enum": ["7", "true", " a>"]}, ["7", "true", " a>"], ["8", "a>"]),
    ],
)
def test_a_string_keeps_to_its_schema_and_arrives_exactly(probe, format, keywords, allowed, barred):
    found = verdicts(probe, format, {"type": "string", **keywords}, allowed + barred)
    for value, verdict in zip(allowed + barred, found, strict=True):
        assert list(map(json.loads, verdict["arguments"])) == [{"a": value}]
        assert (verdict["writable"], verdict["violation"] is None) == (value in allowed,) * 2, value


def test_the_check_counts_a_string_that_the_grammar_stopped_counting(probe):
    [verdict] = verdicts(probe, "glm47", {"type": "string", "maxLength": 3}, ["<abc"])
    assert verdict["violation"].startswith(".properties.a.maxLength ")


def test_a_valid_value_can_be_written_and_the_check_judges_what_the_client_gets(probe):
    counts = Counter()
    for seed in range(120):
        random = Random(seed)
        schema = random_schema(random)
        if "$ref" in json.dumps(schema):
            continue  # Its pointers start at the root.
        judge = Draft202012Validator(schema)
        values = [random_value(random) for _ in range(15)]
        found = verdicts(probe, FORMATS[seed % len(FORMATS)], schema, values)
        for value, verdict in zip(values, found, strict=bool(found)):
            [arguments] = map(json.loads, verdict["arguments"])
            is_valid = judge.is_valid(arguments["a"])
            assert (verdict["violation"] is None) == is_valid, (seed, schema, verdict)
            counts[is_valid, verdict["writable"]] += 1
            if judge.is_valid(value):
                assert arguments == {"a": value}, (seed, schema, verdict)
                assert verdict["writable"] or isinstance(value, dict | list | float), (
                    seed,
                    verdict,
                )
    assert min(counts[True, True], counts[False, False]) > 200, counts


def test_kimi_k3s_tag_must_name_the_values_own_type(probe):
    text = block("kimi_k3", ("f", '{"a": [1]}'))
    texts = [text.replace('"array"', f'"{name}"') for name in ["array", "object", "number"]]
    found = probe({"properties": {"a": {}}}, texts, format="kimi_k3")["texts"]
    assert [verdict["writable"] for verdict in found] == [True, False, False]
