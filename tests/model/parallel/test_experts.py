"""`shoal experts`."""

import json
from xml.etree import ElementTree

import pytest
from shoal_process import run

# The load in the README of DeepSeek's EPLB, after a dense layer.
COUNTS = [
    [0] * 12,
    [90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86],
    [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27],
]
DUMP = {"format": "shoal-expert-distribution", "version": 1, "ranks": 4, "nodes": 2, "groups": 4}
DUMP |= {"logical_count": COUNTS, "physical_to_logical_map": [list(range(12))] * 3}


def means(result):
    assert result.returncode == 0, result.stderr
    return [line.split()[1] for line in result.stdout.splitlines()[-2:]]


def test_a_dump_is_drawn_with_its_balancedness(tmp_path):
    dump, picture = tmp_path / "dump.json", tmp_path / "load.svg"
    dump.write_text(json.dumps(DUMP, indent=1), encoding="utf-8-sig", newline="\r\n")
    before, after = means(run("experts", dump, "--output", picture, "--ep-num-redundant", 4))
    loads = [[sum(row[i : i + 3]) for i in range(0, 12, 3)] for row in COUNTS[1:]]
    assert before == f"{sum(sum(row) / 4 / max(row) for row in loads) / 2:.3f}"
    assert float(after) >= 0.9

    svg = ElementTree.parse(picture).getroot()
    texts = [element.text for element in svg.iterfind("{*}text")]
    assert f"Before: mean balancedness {before}" in texts
    assert f"After: mean balancedness {after}" in texts
    cells = [cell for cell in svg.iterfind("{*}rect") if cell.get("y") == "84"]
    green = [int(cell.get("fill")[3:5], 16) for cell in cells]
    red_over_blue = [cell.get("fill")[1:3] > cell.get("fill")[5:7] for cell in cells]
    assert red_over_blue == [count > sum(COUNTS[1]) / 12 + 1 for count in COUNTS[1]]
    assert green[10] < green[5] < green[1]


def test_json_has_every_layer_and_the_tables_figures():
    flags = ["experts", json.dumps(DUMP), "--ep-num-redundant-experts", 4]
    report = json.loads(run(*flags, "--json").stdout)
    head = {"format": "shoal-experts", "version": 1, "experts": 12, "slots": 16, "ranks": 4}
    assert report.items() >= head.items()
    assert [layer["layer"] for layer in report["layers"]] == [1, 2]
    for layer, counts in zip(report["layers"], COUNTS[1:], strict=True):
        assert layer["expert_tokens"] == counts
        assert layer["before"]["rank_tokens"] == [sum(counts[i : i + 3]) for i in range(0, 12, 3)]
        after = layer["after"]
        assert after["balancedness"] == pytest.approx(sum(counts) / 4 / max(after["rank_tokens"]))
    for side, mean in zip(["before", "after"], means(run(*flags)), strict=True):
        worst = min((layer[side]["balancedness"], layer["layer"]) for layer in report["layers"])
        assert (report[side]["worst_balancedness"], report[side]["worst_layer"]) == worst
        assert f"{report[side]['mean_balancedness']:.3f}" == mean


def test_sglangs_counts_need_the_layout():
    counts = json.dumps({"logical_count": [COUNTS]})
    assert "--ep-size" in run("experts", counts).stderr
    given = run("experts", counts, "--ep-size", 4, "--nnodes", 2, "--groups", 4)
    assert means(given) == means(run("experts", json.dumps(DUMP)))


@pytest.mark.parametrize(
    ("content", "flags", "reason"),
    [
        (b"PK\x03\x04", [], "PyTorch"),
        (json.dumps(DUMP).encode("utf-16"), [], "UTF-16"),
        (json.dumps(DUMP).encode()[:-9], [], "end of input"),
        (b'{"physical_to_logical_map": [[0]]}', [], "counts no tokens"),
        (json.dumps(DUMP).encode(), ["--ep-size", 8], "--ep-num-redundant-experts 4"),
    ],
    ids=range(5),
)
def test_what_cannot_be_drawn_is_refused(tmp_path, content, flags, reason):
    (tmp_path / "dump").write_bytes(content)
    result = run("experts", tmp_path / "dump", "--output", tmp_path / "load.svg", *flags)
    assert (result.returncode, reason in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "load.svg").exists()
