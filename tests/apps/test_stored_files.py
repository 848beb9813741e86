"""The files in version_1/ were written by the release b3df0fa. Never write them again."""

import gzip
import json
from pathlib import Path

from scripted_model import scripted_server
from shoal_process import TINY_CONFIG, run, tiny_server, write_config

STORED = Path(__file__).parent / "version_1"


def test_a_verify_record_opens_whole(tmp_path):
    record = tmp_path / "record.json"
    record.write_bytes(gzip.decompress((STORED / "verify_record.json.gz").read_bytes()))
    with scripted_server(tmp_path, "--enable-deterministic-inference") as server:
        result = run("verify", "--url", server.url, "--record", record)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "prefill      1109" in result.stdout
    assert "decode        240" in result.stdout


def test_an_expert_record_is_drawn_and_places_experts(tmp_path):
    record = STORED / "expert_record.json"
    assert "after         0.981" in run("experts", record, "--ep-size", 2).stdout
    model = write_config(tmp_path, TINY_CONFIG)
    flags = ["--device", "reference", "--tp", 2, "--ep", 2, "--init-expert-location", record]
    result = run("plan", model, *flags)
    assert result.returncode == 0, result.stderr


def test_bench_json_joins_a_new_chart(tmp_path):
    chart = tmp_path / "chart.svg"
    flags = ["--vocab-size", 90, "--input-len", 8, "--output-len", 400, "--chart", chart, "--json"]
    with tiny_server(tmp_path) as server:
        result = run("bench", "--url", server.url, *flags, "--compare", STORED / "bench.json")
    assert result.returncode == 0, result.stderr
    assert "released" in chart.read_text()
    stored, today = json.loads((STORED / "bench.json").read_text()), json.loads(result.stdout)
    assert today["version"] == stored["version"]
    for old, new in [
        (stored["workload"], today["workload"]),
        (stored["runs"][0], today["runs"][0]),
    ]:
        assert {key: type(new[key]) for key in old} == {key: type(old[key]) for key in old}


def test_plan_json_keeps_its_keys(tmp_path):
    stored = json.loads((STORED / "plan.json").read_text())
    model = write_config(tmp_path, TINY_CONFIG)
    today = json.loads(run("plan", model, "--device", "reference", "--json").stdout)
    assert today["version"] == stored["version"]
    assert {key: type(today[key]) for key in stored} == {key: type(stored[key]) for key in stored}
    assert today["bytes_per_rank"].keys() >= stored["bytes_per_rank"].keys()
