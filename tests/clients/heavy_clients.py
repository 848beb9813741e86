"""SGLang's clients and lm-eval, unmodified, against the default model: `make test-clients`."""

import json
import os
import subprocess
import sys

import pytest
from shoal_process import DEFAULT_MODEL


def run_module(folder, *words):
    env = os.environ | {"HF_DATASETS_CACHE": str(folder / "datasets"), "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-m", *map(str, words)]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_bench_serving(chat_server, tmp_path, backend):
    """SGLang 1.0 has it under another name."""
    run_module(
        tmp_path,
        *["sglang.benchmark.server_traffic", "--backend", backend, "--base-url", chat_server.url],
        *["--dataset-name", "random-ids", "--num-prompts", 6, "--random-range-ratio", 1],
        *["--random-input-len", 24, "--random-output-len", 8, "--flush-cache"],
        *["--output-file", "result.jsonl", "--output-details"],
    )
    result = json.loads((tmp_path / "result.jsonl").read_text())
    assert (result["completed"], result["output_lens"]) == (6, [8] * 6)
    assert not any(result["errors"])
    assert result["median_ttft_ms"] > 0


def test_the_gsm8k_script(chat_server, tmp_path):
    # In transformers, each token of these answers leads by 0.9 or more, so rounding cannot flip it.
    rows = [
        {"question": f"Which number comes after {n}?", "answer": f"After {n} comes {n + 1}."}
        for n in (3, 11, 7, 20, 15, 9, 12, 8)
    ]
    report = run_module(
        tmp_path,
        *["sglang.test.few_shot_gsm8k", "--port", chat_server.port, "--max-new-tokens", 32],
        *["--data-path", write_lines(tmp_path / "questions.jsonl", rows)],
    )
    assert "Accuracy: 0.875" in report  # In transformers too, the model puts 17 after 15.


def test_the_front_end_chooses_and_streams(chat_server):
    import sglang as sgl

    @sgl.function
    def program(s):
        s += "The capital of France is"
        s += sgl.select("city", [" Rome", " Paris", " Berlin"])
        s += ". 1, 2, 3, 4,"
        s += sgl.gen("count", max_tokens=6)

    backend = sgl.RuntimeEndpoint(chat_server.url)
    whole = program.run(temperature=0, backend=backend)
    assert (whole["city"], whole["count"]) == (" Paris", " 5, 6,")
    streamed = program.run(temperature=0, backend=backend, stream=True)
    assert "".join(streamed.text_iter()) == whole.text()


def test_lm_eval_scores_choices_and_generates(chat_server, tmp_path):
    cities = ["Paris", "Rome", "Tokyo", "Berlin"]
    rows = [
        {"country": country, "label": i, "city": cities[i]}
        for i, country in enumerate(["France", "Italy", "Japan", "Germany"])
    ]
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_lines(tmp_path / "rows.json", rows))}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": cities}
        | {"doc_to_target": "label", "metric_list": [{"metric": "acc"}]},
        "write": {"output_type": "generate_until", "doc_to_target": "city"}
        | {"generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8}}
        | {"metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}]},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))
    run_module(
        tmp_path,
        *["lm_eval", "--model", "local-completions", "--batch_size", 4, "--output_path", "out"],
        *["--model_args", f"model={DEFAULT_MODEL},base_url={chat_server.url}/v1/completions"],
        *["--include_path", tmp_path, "--tasks", "choose,write", "--num_fewshot", 2],
    )
    [file] = tmp_path.glob("out/*/results*.json")
    results = json.loads(file.read_text())["results"]
    assert results["choose"]["acc,none"] == results["write"]["exact_match,none"] == 1
