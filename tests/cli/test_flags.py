import functools
import json
import re
import shlex
from pathlib import Path

import pytest
from shoal_process import ROOT, TINY_CONFIG, run, tiny_server, write_config


@pytest.fixture
def shoal(tmp_path):
    write_config(tmp_path, TINY_CONFIG)

    def call(flags, command="plan", **options):
        own = ["--json"] if command == "plan" else ["--port", 0]
        words = [command, "--model", tmp_path, "--device", "cpu", *own, *shlex.split(flags)]
        return run(*words, **options)

    return call


def settings(result):
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    return plan["world_size"], plan["context_length"], plan["attention_dp_size"]


@pytest.mark.parametrize(
    "flags",
    [
        "--tp-size 2 --dp-size 2 --enable-dp-attention --context-length 512",
        "--tp 2 --attn-dp-size 2 --context-length 512",
        "--tp 2 --attention-data-parallel-size 2 --dp 1 --context 0.5KI --max-running 8",
        "--tp '2\r' --attn-dp 2 --context-length 0.512K --deepep-mode Low-Latency --dtype BF16",
        "--tp=2 --dp=2 --enable-dp-attention --context-len=512",
        "--tensor-parallel-size 2 --data-parallel 2 --enable-dp-attention --context-l 0.5Ki",
        "--tp 8 --context-length 9 --cuda-graph-bs 1 2 4 --tp 2 --dp 2 --enable-dp-attention "
        "--chunked-prefill-size -1 --context-length 512",
        "--tp 2 --dp 2 --enable-dp-attention --context-length 512 --enable-deepep-moe "
        "--moe-a2a-backend deepep --enable-ep-moe --pp-size 1 --dtype bfloat16",
    ],
)
def test_argparses_spellings_mean_the_same(shoal, flags):
    assert settings(shoal(flags)) == (2, 512, 2)


YAML = "tp-size: 2\ndp: 2\nenable-dp-attention: true\ncontext-length: 512\ncuda-graph-bs: [1, 2]\n"


@pytest.mark.parametrize(
    "saved",
    [
        YAML.encode(),
        b"\xef\xbb\xbf" + YAML.replace("\n", "\r\n").encode(),
        YAML.encode("utf-16"),
        YAML.replace("-", "_").replace("true", "yes").encode(),
        f"---\n# A comment\n{YAML}disable-radix-cache: false\nchat-template:\n".encode(),
        YAML.replace(
            "context-length:", "json-model-override-args:\n  max_position_embeddings:"
        ).encode(),
    ],
    ids=["clean", "Windows", "UTF-16", "underscores", "comments", "nested JSON"],
)
def test_a_config_file_gives_flags(shoal, tmp_path, saved):
    (tmp_path / "flags.yaml").write_bytes(saved)
    assert settings(shoal(f"--config {tmp_path}/flags.yaml")) == (2, 512, 2)
    assert settings(shoal(f"--context-length 64 --config {tmp_path}/flags.yaml")) == (2, 64, 2)


def test_a_whole_number_in_a_config_files_mapping_stays_whole(tmp_path):
    config = tmp_path / "flags.yaml"
    config.write_text("enable-metrics: true\nextra-metric-labels: {shard: 3, share: 0.5}\n")
    with tiny_server(tmp_path, "--config", config) as server, server.open("/metrics") as page:
        text = page.read().decode()
    assert 'shard="3"' in text
    assert 'share="0.5"' in text


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("tp: 2\ncontext-lenght: 5\n", "line 2: unknown flag --context-lenght"),
        ("tp: [1\n", "flags.yaml, line"),
        ("--tp 2\n", "not one YAML mapping"),
        ("enable-dp-attention: maybe\n", "true or false"),
        ("tp: [1, 2]\n", "takes one value"),
    ],
)
def test_a_config_file_that_cannot_be_read_says_where(shoal, tmp_path, saved, words):
    (tmp_path / "flags.yaml").write_text(saved)
    result = shoal(f"--config {tmp_path}/flags.yaml")
    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-runing-requests 4", "did you mean --max-running-requests?"),
        ("--max-model-len 4", "did you mean --context-length?"),
        ("--ctx-size 2048", "did you mean --context-length?"),
        ("-ngl 99", "did you mean --offload-experts?"),
        ("--enable-dp", "--enable-dp is ambiguous"),
        ("--tp", "--tp-size needs a value"),
        ("--host --tp 2", "--host needs a value"),
        ("--tp two", '--tp-size is "two"'),
        ("--port k", '--port is "k"'),
        ("--mem-fraction-static 0,8", "a number from 0 to 1"),
        ("--disable-radix-cache=true", "takes no value"),
        ("\u2013tp 2", "typographic dash"),
        ("--node-rank 1", "from 0 to 0"),
        ("--load-format pt", "use auto, safetensors, gguf, dummy"),
        ("--quantization modelopt_fp4", "the checkpoint is BF16"),
        ("--attn-dp-size 2 --dp 2 --tp 2", "--attn-dp-size 2 cannot be combined with --dp-size 2"),
        ("--kv-cache-dtype NVFP4", "NVFP4 is not supported: that number format"),
        ("--enable-strict-thinking", "--enable-strict-thinking is refused"),
        ("--enable-watermark", "would change the model's output"),
        ("--return-output-ids", "return_token_ids"),
        ("""--model-loader-extra-config '{"presharded_path": "x"}'""", '"presharded_path"'),
        ("--tp 2 --numa-node 0", "1 of the 2 numbers"),
        ("--enable-lora --max-lora-rank 8", "both --max-lora-rank and --lora-target-modules"),
        ("--lora-paths a=/x a=/y", "two adapters named"),
        ("--json-model-override-args {a:1}", "--json-model-override-args is not valid JSON"),
    ],
)
def test_a_wrong_flag_exits_2_and_says_why(shoal, flags, words):
    result = shoal(flags)
    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    ("command", "flag", "owner"),
    [
        ("serve", "--gpu", "plan"),
        ("check", "--gpu", "plan"),
        ("serve", "--json", "plan"),
        ("plan", "--record", "verify"),
    ],
)
def test_another_commands_flag_is_not_an_abbreviation(command, flag, owner):
    result = run(command, flag, 2)
    assert result.returncode == 2
    assert f"error: unknown flag {flag}: it belongs to `shoal {owner}`" in result.stderr


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--schedule-policy uniboost", "uniboost is served as fcfs"),
        ("--load-format fastsafetensors", "fastsafetensors is served by"),
        ("--enable-lmcache", "--enable-lmcache has no effect"),
        ("--hicache-ratio 3", "--hicache-ratio has no effect without --enable-hierarchical-cache"),
        ("--enable-hicache --hicache-storage-backend nixl", "nixl has no effect"),
        (
            """--model-loader-extra-config '{"enable_multithread_load": true}'""",
            "config has no effect",
        ),
    ],
)
def test_what_is_served_another_way_gets_a_line(shoal, flags, note):
    result = shoal(flags)
    assert result.returncode == 0
    assert note in result.stderr


@pytest.mark.parametrize(("cap", "each"), [(1, 1), (6, 3), (100, 4)])
def test_a_cap_only_lowers_the_running_requests(shoal, cap, each):
    flags = f"--tp 2 --attn-dp-size 2 --max-running-requests 8 --max-running-requests-cap {cap}"
    assert json.loads(shoal(flags).stdout)["max_running_requests_per_dp"] == each


def test_a_variable_allows_a_context_past_the_models(shoal):
    assert shoal("--context-length 200k").returncode == 2
    allowed = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
    assert settings(shoal("--context-length 200k", env=allowed)) == (1, 200_000, 1)


def test_a_flag_or_variable_with_no_effect_gets_one_line(shoal):
    flags = "--enable-torch-compile --sampling-backend pytorch --enable-torch-compile"
    result = shoal(flags, env={"SGL_ENABLE_JIT_DEEPGEMM": "0"})
    assert result.returncode == 0
    for name in ["--enable-torch-compile", "--sampling-backend", "SGL_ENABLE_JIT_DEEPGEMM"]:
        assert result.stderr.count(f"{name} has no effect") == 1


def test_the_docs_page_is_the_tables():
    assert run("flags").stdout == (ROOT / "docs/flags.md").read_text(), (
        "shoal flags > docs/flags.md"
    )


COMMANDS = ["serve", "plan", "check", "router", "chat", "verify", "bench", "experts"]


@functools.cache
def rows_of(command):
    """Its rows of the docs page, each as a list of cells."""
    parts = {part.split()[0]: part for part in run("flags").stdout.split("\n## shoal ")[1:]}
    text = parts["serve"] + parts["plan"] if command == "plan" else parts[command]
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| `")]


def working_flags(command):
    """The usual name and the default of each flag that does something."""
    rows = [row for row in rows_of(command) if len(row) == 3 and row[0].startswith("`--")]
    return {re.match(r"`([a-z0-9-]+)", names)[1]: default for names, default, _ in rows}


@pytest.mark.parametrize("command", COMMANDS)
def test_no_name_is_in_a_commands_table_twice(command):
    names = re.findall(r"`([\w-]+)", " ".join(row[0] for row in rows_of(command)))
    assert len(names) == len(set(names)) > (500 if command in ["serve", "plan"] else 5)


def test_a_row_gives_its_flags_default_or_its_reason():
    assert working_flags("serve")["--max-queued-requests"] == "65536"
    assert working_flags("router")["--decode-policy"] == "least_load"
    assert working_flags("verify")["--timeout"] == "300"
    reasons = {row[0]: row[1] for row in rows_of("serve")}
    assert reasons["`--dtype`"].startswith("refused unless `auto`")
    assert reasons["`--hicache-io-backend`"].startswith("no effect")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_each_flag_that_does_something_within_100_columns(command):
    lines = run(command, "--help").stdout.splitlines()
    listed = [line.split()[0] for line in lines if line.startswith("  --")]
    assert listed == list(working_flags(command)) != []
    assert max(map(len, lines)) <= 100


def test_server_info_has_every_flag_and_no_secret(tmp_path):
    flags = ["--admin-api-key", "sesame", "--bucket-e2e-request-latency", 2, 0.5, "--tp", 2]
    flags += ["--attn-dp-size", 2]
    with tiny_server(tmp_path, *flags, "--eplb-rebalance-num-iterations", "2k") as server:
        info = server.call("/server_info")
        ranks = [Path(f"/proc/{pid}/cmdline").read_text() for pid in server.children()]
    assert {name[2:].replace("-", "_") for name in working_flags("serve")} <= set(info)
    assert (info["api_key"], info["admin_api_key"]) == (None, "<redacted>")
    assert info["bucket_e2e_request_latency"] == [0.5, 2]
    assert (info["dp_size"], info["attn_dp_size"], info["plan"]["attention_dp_size"]) == (1, 2, 2)
    assert info["eplb_rebalance_num_iterations"] == 2000
    assert sum("--eplb-rebalance-num-iterations=2k" in words for words in ranks) == 2
    assert "sesame" not in str(info) + str(ranks)


def test_a_listed_layouts_command_repeats_the_flags_but_no_secret(tmp_path):
    model = write_config(tmp_path, TINY_CONFIG)
    flags = "--gpu h200 --gpus 2 --json --api-key sesame --nnodes 1 --weight-version 'a b'"
    result = run("plan", model, *shlex.split(flags))
    words = shlex.split(json.loads(result.stdout)["layouts"][0]["command"])
    assert words[2:7] == ["--model-path", str(model), "--weight-version", "a b", "--tp-size"]
