"""Metrics, as Prometheus's own client parses them, and the logs."""

import json
import re
import subprocess

import pytest
from raw_http import ENDLESS, IDLE, send
from scrape import Scrape
from shoal_process import DEFAULT_MODEL, ROOT, Server, run, tiny_server

AWKWARD = 'a "b"\\n\n{} %s \x1b[2J\x7f\x9b\u2028\u202e é'


def test_the_counters_agree_with_the_replies(tmp_path):
    flags = ["--enable-metrics", "--max-total-tokens", 128, "--schedule-conservativeness", 0]
    with tiny_server(tmp_path, *flags) as server:
        body = {"input_ids": [[7] * 20 + [i] for i in range(6)]}
        whole = server.call("/generate", body | {"sampling_params": {"max_new_tokens": 60}})
        last = server.stream("/generate", {"input_ids": [5] * 100})[-1]
        assert server.status("/generate", {"input_ids": [97]}) == 400
        assert server.status("/no/such/route") == 404
        scrape = Scrape(server)

    def total(key):
        return sum(reply["meta_info"][key] for reply in [*whole, last])

    assert scrape("num_requests_total", is_streaming="false") == 6
    assert scrape("generation_tokens_total", is_streaming="true") == 28
    assert scrape("prompt_tokens_total") == scrape("prompt_tokens_histogram_sum")
    assert scrape("prompt_tokens_total") == total("prompt_tokens")
    assert scrape("generation_tokens_total") == total("completion_tokens")
    assert scrape("realtime_tokens_total", mode="decode") == total("completion_tokens")
    assert scrape("realtime_tokens_total") == total("prompt_tokens") + total("completion_tokens")
    assert scrape("cached_tokens_total") == total("cached_tokens") > 0
    assert scrape("realtime_tokens_total", mode="prefill_cache") == total("cached_tokens")
    assert scrape("num_retracted_requests_total") == total("total_retractions") > 0
    assert scrape("evicted_tokens_total") > 0
    assert scrape("inter_token_latency_seconds_count") == total("completion_tokens") - 7
    stages = ["queue_time", "time_to_first_token", "e2e_request_latency"]
    assert [scrape(f"{stage}_seconds_count") for stage in stages] == [7] * 3
    queued, first, ended = (scrape(f"{stage}_seconds_sum") for stage in stages)
    assert 0 < queued < first < ended
    assert first + scrape("inter_token_latency_seconds_sum") == pytest.approx(ended)
    assert scrape("http_responses_total", endpoint="/generate", status_code="200") == 2
    assert scrape("http_responses_total", endpoint="/generate", status_code="400") == 1
    assert scrape("http_responses_total", endpoint="other", status_code="404") == 1
    assert scrape("num_aborted_requests_total") == scrape("token_usage") == 0


def test_the_gauges_show_the_load_and_every_way_out_is_counted(tmp_path):
    flags = ["--enable-metrics", "--max-running-requests", 1, "--max-queued-requests", 1]
    with tiny_server(tmp_path, *flags) as server:
        with send(server, ENDLESS | {"rid": "running"}):
            server.wait_for_load(num_reqs=1)
            with send(server, {"input_ids": [1] * 5000}):
                server.wait_for_load(num_waiting_reqs=1, num_pending_tokens=5000)
                assert server.call("/get_load")[0]["num_tokens"] > 5000
                [load] = server.call("/v1/loads?dp_rank=0&include=core")["loads"]
                assert (load["num_running_reqs"], load["num_waiting_reqs"]) == (1, 1)
                assert load["num_total_tokens"] - load["num_used_tokens"] == 5000
                assert "use 0 to 0" in server.call("/v1/loads?dp_rank=1", status=400)["message"]
                assert server.status("/generate", ENDLESS) == 503
                busy = Scrape(server)
            server.wait_for_load(num_reqs=1)
            server.status("/abort_request", {"rid": "running"})
            server.wait_for_load(**IDLE)
        assert any(Scrape(server)("num_aborted_requests_total") == 3 for _ in range(1000))
        idle = Scrape(server)
    assert (busy("num_running_reqs"), busy("num_queue_reqs")) == (1, 1)
    assert busy("token_usage") == busy("num_used_tokens") / busy("max_total_num_tokens") > 0
    assert idle("num_requests_total") == idle("gen_throughput") == idle("num_used_tokens") == 0


def test_labels_and_buckets_are_the_operators_and_the_dashboard_finds_its_series(tmp_path):
    flags = ["--enable-metrics", "--served-model-name", AWKWARD, "--api-key", "key"]
    flags += ["--extra-metric-labels", '{"zone": 3}', "--bucket-time-to-first-token", 5, 0.25, 5]
    with tiny_server(tmp_path, *flags) as server:
        assert server.status("/v1/models") == 401
        samples = Scrape(server).samples
    assert {(s.labels["model_name"], s.labels["zone"]) for s in samples} == {(AWKWARD, "3")}
    bounds = {s.labels["le"] for s in samples if s.name.endswith("first_token_seconds_bucket")}
    assert bounds == {"0.25", "5", "+Inf"}
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert set() < set(re.findall(r"sglang:\w+", " ".join(queries))) <= {s.name for s in samples}


@pytest.mark.parametrize("labels", ["zone=3", '{"le": "1"}', '{"dp_rank": "1"}', '{"a b": "1"}'])
def test_a_label_that_would_break_a_scrape_is_refused(labels):
    result = run("serve", "--model-path", "unused", "--extra-metric-labels", labels)
    assert result.returncode == 2
    assert "--extra-metric-labels" in result.stderr


def test_metrics_need_their_flag(chat_server):
    assert "--enable-metrics" in chat_server.call("/metrics", status=404)["message"]


def finish(server):
    server.process.terminate()
    assert server.process.wait(60) == 0
    server.reader.join()


def test_the_periodic_line_gives_the_load_and_the_cache_hits(tmp_path):
    with tiny_server(tmp_path, "--decode-log-interval", 10) as server:
        server.generate([3] * 64, {"max_new_tokens": 10, "n": 2})
        finish(server)
    [line] = [line for line in server.log if "tokens/s" in line]
    assert re.search(r"2 running, 0 waiting, KV \d+% used, .* decode [\d.]+ tokens/s", line)
    assert "38% of prompt tokens cached" in line  # 48 of 128.


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_the_request_log_keeps_to_its_level_and_to_one_line(tmp_path, level):
    with tiny_server(tmp_path, "--log-requests", "--log-requests-level", level) as server:
        sampling = {"max_new_tokens": 2, "top_p": 0.7}
        server.generate([11] * 300 + [42] + [12] * 300, sampling, rid=AWKWARD)
        finish(server)
    received, finished = (line[:-1] for line in server.log if " rid=" in line)
    assert received.isprintable()
    assert "prompt_tokens=601" in received
    assert 'finish_reason="length" completion_tokens=2' in finished
    shown = ["top_p=0.7 " in received, 'prompt="11 11' in received, " 11 42 12 " in received]
    assert shown == [level >= 1, level >= 2, level >= 3]
    assert ("output=" in finished) == (level >= 2)


def test_the_json_log_reads_back_as_what_was_sent():
    flags = ["--log-requests", "--log-requests-format", "json"]
    with Server(DEFAULT_MODEL, *flags, stdout=subprocess.PIPE) as server:
        reply = server.generate(AWKWARD, {"max_new_tokens": 3}, rid=AWKWARD)
        long = {"ignore_eos": True, "max_new_tokens": 4000}
        with send(server, {"text": "Hi", "sampling_params": long}):
            server.wait_for_load(num_reqs=1)
        lines = [server.process.stdout.readline() for _ in range(4)]
    assert all(line.isascii() for line in lines)
    records = [json.loads(line) for line in lines]
    received, finished = (record for record in records if record["rid"] == AWKWARD)
    assert (received["prompt"], finished["output"]) == (AWKWARD, reply["text"])
    assert records[-1]["finish_reason"] == "disconnect"
