"""`shoal plan` on the deployments that SGLang's users reported, and on ones that cannot work."""

import json
import re
import shlex

import pytest
from full_size_configs import MODELS, R1
from shoal_process import run, write_config

GIB = 2**30
WIDE = "--enable-dp-attention --enable-dp-lm-head --moe-dense-tp-size 1 --enable-deepep-moe"
K2_DECODE = f"""--gpu h200 {WIDE} --deepep-mode low_latency --disaggregation-mode decode --tp 96
    --dp 96 --nnodes 12 --ep-num-redundant-experts 96 --enable-eplb --enable-two-batch-overlap
    --max-running-requests 46080 --cuda-graph-max-bs 64 --mem-fraction-static 0.6"""
K2_PREFILL = f"""--gpu h200 {WIDE} --deepep-mode normal --disaggregation-mode prefill --tp 32
    --dp 32 --nnodes 4 --ep-num-redundant-experts 32 --max-total-tokens 131072"""


@pytest.fixture
def plan(tmp_path):
    def call(model, flags, **options):
        write_config(tmp_path, MODELS[model])
        return run("plan", "--model-path", tmp_path, *shlex.split(flags), **options)

    return call


@pytest.fixture
def figures(plan):
    def call(model, flags, **options):
        result = plan(model, flags + " --json", **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return call


def test_kimis_two_halves_fit(figures):
    decode, prefill = figures("k2", K2_DECODE), figures("k2", K2_PREFILL)
    assert (decode["world_size"], decode["experts_per_rank"]) == (96, 5)
    assert decode["max_running_requests_per_dp"] == 480
    sizes = decode["bytes_per_rank"]
    assert sizes["total"] == sum(sizes.values()) - sizes["total"] < 140 * GIB
    assert sizes["weights"] + sizes["kv"] == pytest.approx(0.6 * 139 * GIB, rel=0.001)
    assert (prefill["experts_per_rank"], prefill["prefill_tokens_per_dp"]) == (13, 256)
    assert prefill["kv_tokens_per_rank"] == 131072


def test_with_split_kv_eight_gpus_hold_glms_whole_context(figures):
    flags = "--gpu h200 --tp 8 --speculative-algorithm EAGLE --speculative-num-steps 5"
    assert figures("glm53", flags)["longest_request"] < 250_000
    assert figures("glm53", f"{flags} --dcp-size 8")["longest_request"] == 1_048_576


def test_stages_are_balanced_and_start_where_keys_are_chosen(figures):
    flags = "--gpu h200 --tp 4 --pp-size 4 --nnodes 2"
    found = figures("glm53", flags)
    assert (found["world_size"], found["nodes"]) == (16, 2)
    assert found["layers_per_stage"] == [18, 20, 20, 20]
    given = figures("glm53", flags, env={"SGLANG_PP_LAYER_PARTITION": "14, 20, 20, 24"})
    assert (given["layers_per_stage"], given["stage"]) == ([14, 20, 20, 24], 3)
    assert given["kv_tokens_per_rank"] < found["kv_tokens_per_rank"]


@pytest.mark.parametrize("prefix", ["SGLANG", "SGL"])
def test_the_dispatch_capacity_sizes_the_exchange_and_never_refuses(figures, prefix):
    usual = figures("k2", K2_DECODE)
    larger = figures(
        "k2", K2_DECODE, env={f"{prefix}_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "480"}
    )
    assert larger["bytes_per_rank"]["exchange"] > 2 * usual["bytes_per_rank"]["exchange"]
    assert "4 rounds" in str(usual["warnings"])
    assert "rounds" not in str(larger["warnings"])


def test_without_a_fraction_kv_takes_what_is_left(figures):
    result = figures("r1", "--gpu-memory 141GiB --tp 8")
    assert 0 <= 141 * GIB - result["bytes_per_rank"]["total"] < 65 * 70272
    assert result["bytes_per_rank"]["weights"] == pytest.approx(671e9 / 8, rel=0.05)


@pytest.mark.parametrize(
    ("model", "flags", "published"),
    [
        ("k25", "--device cpu", 595e9),
        ("m2", "--gpu-memory 1000", 230e9),
        ("v4_flash", "--gpu-memory 1000 --speculative-algorithm EAGLE", 148.66 * GIB),
        ("v4_pro", "--gpu-memory 1000 --speculative-algorithm EAGLE", 865e9),
        ("qwen3_5", "--gpu-memory 1000 --speculative-algorithm EAGLE", 807e9),
        ("glm5_flash", "--gpu-memory 1000 --speculative-algorithm EAGLE", 328.3e9),
        ("k3", "--gpu-memory 2000", 1561e9),
    ],
)
def test_the_weights_have_their_published_size(plan, model, flags, published):
    result = plan(model, flags)  # A CPU with too little memory gives the size in its refusal.
    weights = re.search(r"weights +([\d.]+) ([GT])iB", result.stdout + result.stderr)
    assert float(weights[1]) * GIB * (1024 if weights[2] == "T" else 1) == pytest.approx(
        published, rel=0.02
    )


@pytest.mark.parametrize(("flags", "kv_heads"), [("--tp 4", 2), ("--tp 8 --ep 8", 1)])
def test_minimax_splits_its_kv_heads(figures, flags, kv_heads):
    assert figures("m2", "--gpu h100 " + flags)["kv_bytes_per_token"] == 62 * kv_heads * 512


def test_v4_pros_agent_recipe_fits_one_node_with_its_share_of_window_pages(figures):
    result = figures(
        "v4_pro",
        """--gpu h200 --tp-size 8 --mem-fraction-static 0.88 --chunked-prefill-size 4096
        --moe-runner-backend marlin --swa-full-tokens-ratio 0.1 --max-running-requests 32
        --speculative-algorithm EAGLE --speculative-num-steps 3""",
    )
    assert (result["page_size"], result["requests_that_fit_per_dp"]) == (128, 32)
    assert result["window_pages_per_rank"] == pytest.approx(
        result["kv_tokens_per_rank"] / 1280, abs=2
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--page-size 64", "whole groups of the 128 tokens that this model pools\n       use 128"),
        ("--max-total-tokens 100", "use 128 or more\n"),
        ("--tp 16 --nnodes 2", "8 output groups do not divide over 16 ranks"),
        (
            "--speculative-algorithm NGRAM",
            "can undo 6 drafts a step, so a request gets no more",
        ),
        (
            "--swa-full-tokens-ratio 0",
            "raise --swa-full-tokens-ratio",
        ),
        ("""--json-model-override-args '{"num_hidden_layers": 45}'""", "0, 4 or 128 for 45 layers"),
        ("""--json-model-override-args '{"hc_mult": 8}'""", "streams is 8, and the limit is 4"),
    ],
)
def test_v4_says_what_it_cannot_do_as_asked(plan, flags, message):
    result = plan("v4_flash", "--gpu-memory 1000 " + flags)
    assert message in result.stdout + result.stderr


def test_graphs_that_crowd_out_kv_are_named_with_the_flag_that_helps(plan, figures):
    drafting = "--tp 8 --speculative-algorithm EAGLE "
    assert "lower --cuda-graph-max-bs" in str(
        figures("v4_pro", drafting + "--gpu h200")["warnings"]
    )
    wide = (
        drafting + "--gpu h100 --attn-dp-size 8 --moe-a2a-backend deepep --enable-two-batch-overlap"
    )
    assert "lower --cuda-graph-max-bs" in plan("v4_flash", wide).stderr
    assert "graphs take" not in str(
        figures("v4_flash", wide + " --cuda-graph-max-bs 64")["warnings"]
    )


def test_an_fp8_cache_and_its_index_are_sized(figures):
    flags = "--gpu h800 --tp 16 --nnodes 2 --kv-cache-dtype fp8_e4m3 --max-running-requests 5120"
    result = figures("v32", flags)
    assert result["kv_bytes_per_token"] == 48068
    assert "--max-running-requests will hardly be reached" in str(result["warnings"])


def test_drafting_adds_the_mtp_layers_weights_and_cache(figures):
    plain = figures("r1", "--gpu-memory 1000")
    drafting = figures("r1", "--gpu-memory 1000 --speculative-algorithm NEXTN")
    assert drafting["kv_bytes_per_token"] == 70272 // 61 * 62
    added = drafting["bytes_per_rank"]["weights"] - plain["bytes_per_rank"]["weights"]
    layer, bf16_projection = 11.5e9, 2 * 7168 * 2 * 7168
    assert added == pytest.approx(layer + bf16_projection, rel=0.005)


def test_the_text_shows_the_layout_the_memory_and_the_capacity(plan):
    text = plan("k2", K2_DECODE + " --request-length 2176").stdout
    for words in [
        "96 groups of 1 rank",
        "5 a rank",
        "480 requests",
        "exchange buffers",
        "[WW",
        "of 2,176 tokens",
    ]:
        assert words in text


@pytest.mark.parametrize(
    ("model", "flags", "cause", "remedy"),
    [
        ("k2", K2_DECODE + " --ep-num-redundant-experts 95", "384 routed + 95", "0, 96 or 192"),
        ("k2", K2_DECODE + " --nnodes 7", "96 ranks do not divide over 7", "--nnodes 4, 6 or 8"),
        ("k2", K2_DECODE + " --dp 7", "into 7 attention groups", "--dp-size"),
        (
            "k2",
            K2_DECODE + " --dp 8",
            "64 attention heads do not divide over 12",
            "--dp-size 3, 6 or 12",
        ),
        ("k2", K2_DECODE.replace("--enable-dp-lm-head", ""), "163840", "--enable-dp-lm-head"),
        ("k2", K2_DECODE.replace("--moe-dense-tp-size 1", ""), "18432", "--moe-dense-tp-size 1"),
        ("k2", K2_DECODE + " --speculative-algorithm NEXTN", "has none", "NGRAM"),
        (
            "k2",
            K2_PREFILL + " --page-size 64 --chunked-prefill-size 8000",
            "250 tokens",
            "6144 or 8192",
        ),
        ("r1", "--gpu h200 --tp 2", "does not fit", "it fits on 8"),
        ("r1", "--gpu h100 --gpus 8", "no layout fits", "it fits on 16"),
        ("r1", "--gpu h200 --gpus 8 --context-length 200000", "163840", "LONGER_CONTEXT_LEN=1"),
        ("k2", "--gpu h200 --gpus 16 --speculative-algorithm NEXTN", "has none", "NGRAM"),
        ("r1", "--gpu h200 --tp 8 --ep 3", "3 expert groups", "--ep-size 1, 2 or 4"),
        (
            "r1",
            "--gpu h200 --tp 32 --moe-dense-tp-size 1",
            "2048 does not split 32",
            "--ep-size 2, 4 or 8",
        ),
        ("r1", "--gpu h200 --tp 8 --dp 2 --nnodes 2", "whole replicas", "--attn-dp-size"),
        (
            "r1",
            "--gpu h200 --tp 8 --attn-dp-size 3",
            "3 attention groups",
            "--attn-dp-size 1, 2 or 4",
        ),
        ("r1", "--gpu h200 --tp 16", "16 GPUs on one node", "--nnodes 2"),
        ("r1", "--gpu h200 --tp 8 --dp 2", "16 GPUs on one node", "shoal router"),
        ("r1", "--gpu h200 --tp 8 --base-gpu-id 1", "9 GPUs on one node", "--base-gpu-id"),
        ("r1", "--gpu h200 --gpus 16 --nnodes 1", "at 8 a node", "--gpus-per-node"),
        ("r1", "--gpu h200 --tp 8 --nnodes 2 --dist-init-addr x", "is not HOST:PORT", "node 0"),
        ("r1", "--gpu h200 --tp 8 --mem-fraction-static 0.5", "weights alone", "use 0.5"),
        ("r1", "--gpu h200 --tp 8 --context-length 200000", "163840", "LONGER_CONTEXT_LEN=1"),
        ("r1", "--gpu h200 --tp 8 --pp 2", "needs 16 GPUs", "use --nnodes 2"),
        ("r1", "--gpu-memory 81559 --tp 16", "81559", "MiB"),
    ],
)
def test_what_cannot_work_is_refused_with_the_numbers_and_a_remedy(
    plan, model, flags, cause, remedy
):
    result = plan(model, flags + " --json")
    assert (result.returncode, result.stdout) == (2, "")
    first, rest = result.stderr[result.stderr.index("error: ") :].split("\n", 1)
    assert cause in first
    assert remedy in rest


def test_a_decode_worker_may_have_a_chunk_that_is_no_multiple_of_the_page(figures):
    assert figures("k2", K2_DECODE + " --page-size 64")["prefill_tokens_per_dp"] == 85


@pytest.mark.parametrize(
    ("model", "gpus", "more"),
    [("r1", 8, ""), ("r1", 32, ""), ("k2", 96, ""), ("r1", 16, "--deepep-mode normal")],
)
def test_each_listed_layout_plans_as_its_command_says(figures, model, gpus, more):
    layouts = figures(model, f"--gpu h200 --gpus {gpus} --context-length 32768 {more}")["layouts"]
    assert len(layouts) > 2
    totals = [layout["kv_tokens_total"] for layout in layouts]
    assert totals == sorted(totals, reverse=True)
    for layout in layouts:
        flags = layout.pop("command").removeprefix("shoal serve").replace("$NODE_RANK", "0")
        assert layout == figures(model, flags + " --gpu h200")
        assert layout["world_size"] == gpus


def test_a_search_keeps_room_for_the_ranks_to_lose(figures):
    listed = figures("k2", "--gpu h200 --gpus 32 --max-lost-ranks 8")["layouts"]
    assert listed
    for layout in listed:
        assert (layout["max_lost_ranks"], layout["experts_per_rank"]) == (8, 384 // 24)
        assert layout["command"].count("--max-lost-ranks") == 1


def test_larger_nodes_can_be_planned_for(figures):
    assert figures("r1", "--gpu h100 --tp 16 --gpus-per-node 16")["nodes"] == 1
    listed = figures("r1", "--gpu h100 --gpus 16 --gpus-per-node 16")
    assert {layout["nodes"] for layout in listed["layouts"]} == {1}
    assert listed["replicated"] is None


@pytest.mark.parametrize(("card", "servers"), [("h200", 4), ("h100", 2)])
def test_replicas_are_offered_on_the_fewest_nodes_that_hold_the_model(plan, figures, card, servers):
    each = figures("r1", f"--gpu {card} --gpus {32 // servers}")["layouts"]
    listed = figures("r1", f"--gpu {card} --gpus 32")
    assert listed["replicated"] == {"servers": servers, "layouts": each}

    text = plan("r1", f"--gpu {card} --gpus 32").stdout
    assert f"{servers} replicas of {32 // servers} GPUs" in text
    for layout in listed["layouts"] + each:
        fitting = layout["requests_that_fit_per_dp"] * layout["attention_dp_size"]
        assert f"fit at once: {fitting:,} requests of 4,096 tokens" in text


def test_a_listed_layout_that_serve_would_refuse_says_so(plan):
    narrow_rope = """--json-model-override-args '{"qk_rope_head_dim": 32}'"""
    listed = plan("r1", f"--gpu h200 --gpus 8 {narrow_rope}").stdout
    assert listed.count("`shoal serve` cannot run it") == listed.count("  shoal serve ") > 0


CLEAN = json.dumps(R1, indent=2)
WITH_DECIMALS = CLEAN.replace(": 61,", ": 61.0,").replace("163840", "1.6384e5")


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        WITH_DECIMALS.encode(),
    ],
    ids=["byte-order mark", "Windows line ends", "whole floats"],
)
def test_a_config_as_people_save_it_gives_the_clean_plan(figures, tmp_path, saved):
    clean = figures("r1", "--gpu h200 --tp 8")
    (tmp_path / "config.json").write_bytes(saved)
    assert json.loads(run("plan", tmp_path, "--gpu=h200", "--tp=8", "--json").stdout) == clean


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("7168,", "7168,,").encode(), "line 4"),
        (CLEAN.replace("7168", '"7168"').encode(), '"hidden_size" is "7168"'),
        (CLEAN.replace("kv_lora_rank", "kv_rank").encode(), '"kv_lora_rank" is missing'),
        (CLEAN.replace("7168", "9999999").encode(), "the hidden size is 9999999"),
        (CLEAN.replace("deepseek_v3", "mamba").encode(), "deepseek_v2"),
        (CLEAN.replace('"fp8"', '"awq"').encode(), '"quant_method" is "awq"'),
        (CLEAN.replace('"n_group": 8', '"n_group": 7').encode(), "256 experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_read_says_why(tmp_path, saved, words):
    (tmp_path / "config.json").write_bytes(saved)
    result = run("plan", "--model-path", tmp_path, "--gpu", "h200", "--tp", 8)
    assert result.returncode == 2
    assert "config.json" in result.stderr
    assert words in result.stderr


def test_v41s_tables_are_in_host_memory_and_make_up_its_published_size(figures):
    found = figures("v41_flash", "--gpu-memory 1000 --speculative-algorithm DSPARK")
    assert found["ngram_table_bytes"] == (384006168 + 384016682) * (256 + 8)
    weights = found["bytes_per_rank"]["weights"]
    assert weights == pytest.approx(509.3e9 - found["ngram_table_bytes"], rel=0.02)
