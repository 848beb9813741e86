import json
import re
import shlex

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
        ("--enable-dp", "--enable-dp is ambiguous"),
        ("--tp", "--tp-size needs a value"),
        ("--host --tp 2", "--host needs a value"),
        ("--tp two", '--tp-size is "two"'),
        ("--port k", '--port is "k"'),
        ("--mem-fraction-static 0,8", "a number from 0 to 1"),
        ("--disable-radix-cache=true", "takes no value"),
        ("\u2013tp 2", "typographic dash"),
        ("--node-rank 1", "from 0 to 0"),
        ("--load-format gguf", "auto, safetensors or dummy"),
        ("--quantization fp8", "the checkpoint is BF16"),
        ("--lora-paths a b", "LoRA adapters are not supported"),
        ("--json-model-override-args {a:1}", "--json-model-override-args is not valid JSON"),
    ],
)
def test_a_wrong_flag_exits_2_and_says_why(shoal, flags, words):
    result = shoal(flags)
    assert result.returncode == 2
    assert words in result.stderr


def test_a_variable_allows_a_context_past_the_models(shoal):
    assert shoal("--context-length 200k").returncode == 2
    allowed = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
    assert settings(shoal("--context-length 200k", env=allowed)) == (1, 200_000, 1)


def test_a_flag_or_variable_with_no_effect_gets_one_line(shoal):
    flags = "--enable-torch-compile --attention-backend fa3 --enable-torch-compile"
    result = shoal(flags, env={"SGL_ENABLE_JIT_DEEPGEMM": "0"})
    assert result.returncode == 0
    for name in ["--enable-torch-compile", "--attention-backend", "SGL_ENABLE_JIT_DEEPGEMM"]:
        assert result.stderr.count(f"{name} has no effect") == 1


def test_the_docs_page_is_the_tables():
    assert run("flags").stdout == (ROOT / "docs/flags.md").read_text(), (
        "shoal flags > docs/flags.md"
    )


def test_no_flag_is_in_the_table_twice():
    cells = [
        line.split("|")[1] for line in run("flags").stdout.splitlines() if line.startswith("|")
    ]
    names = re.findall(r"`(--[a-z0-9-]+)", " ".join(cells))
    assert len(names) == len(set(names)) > 500


@pytest.mark.parametrize("command", ["serve", "plan"])
def test_help_gives_one_line_to_each_flag_that_does_something(command):
    page = run("flags").stdout
    tables = [table for table in page.split("\n## ") if "| Flag | Meaning |" in table]
    tables = [table for table in tables if command == "plan" or not table.startswith("Planning")]
    working = re.findall(r"^\| `(--[a-z0-9-]+)", "\n".join(tables), re.MULTILINE)
    lines = run(command, "--help").stdout.splitlines()
    assert [line.split()[0] for line in lines if line.startswith(" ")] == working != []
    assert max(map(len, lines)) <= 100
