"""Hybrid models, DeepSeek-V4.1 and their drafters, in every way of serving them."""

import random
import shutil

import pytest
from breadth import TEST_ALL
from draft_checkpoints import DRAFTS, method_of, write_draft
from exact_serving import FEW_TOKENS, WHOLE_SUMS, bits
from narrow_models import NARROW
from pairs import Pair
from shoal_process import Server, run, write_config
from small_checkpoints import load_oracle

DRAW = random.Random(0)
COMMON = [DRAW.randrange(509) for _ in range(70)]
PROMPTS = [COMMON[:n] + [DRAW.randrange(509) for _ in range(n)] for n in [1, 20, 70]]
SAMPLING = {"sampling_seed": 1, "max_new_tokens": 40, "ignore_eos": True, "logit_bias": FEW_TOKENS}
SCORED = {"sampling_params": SAMPLING, "return_logprob": True, "top_logprobs_num": 2}
TOGETHER = SCORED | {"input_ids": PROMPTS}
SMALL = "--max-total-tokens 2048 --context-length 256 --max-running-requests 8"
EXACT = SMALL + " --enable-deterministic-inference"
CRAMPED = "--chunked-prefill-size 42 --cuda-graph-bs 1 2"
HALVES = " --enable-two-batch-overlap"
GATHERED = "--tp 4 --attn-dp-size 2 --ep 2"
DRAFTERS = [
    ("qwen3_5_moe", "mtp"),
    ("glm5_next", "mtp"),
    ("kimi_k3", "dspark"),
    ("v41", "bundled"),
    ("qwen3_5_moe", "eagle3"),
]


@pytest.fixture
def drafting(tmp_path):
    def flags(drafter):
        every = "--disable-adaptive-speculation --speculative-algorithm"
        if drafter not in DRAFTS:
            return every + (" NEXTN" if drafter == "mtp" else " DSPARK")
        config = DRAFTS[drafter] | NARROW | {"head_dim": 8}
        write_draft(tmp_path / "draft", config)
        return f"{every} {method_of(config)} --speculative-draft-model-path {tmp_path / 'draft'}"

    return flags


def serve(folder, flags, **more):
    return Server(folder, "--skip-tokenizer-init", "--cpu-threads", 1, *flags.split(), **more)


def each(replies, key):
    return [reply["meta_info"][key] for reply in replies]


def each_alone(folder, flags):
    with serve(folder, f"{EXACT} {flags} --disable-radix-cache") as server:
        return [server.call("/generate", SCORED | {"input_ids": ids}) for ids in PROMPTS]


@pytest.mark.parametrize(("family", "drafter"), DRAFTERS)
def test_ranks_batch_chunks_cache_and_drafts_change_no_bit(checkpoint, drafting, family, drafter):
    folder = checkpoint(family).folder
    with serve(folder, f"{EXACT} {WHOLE_SUMS + HALVES} {CRAMPED} {drafting(drafter)}") as server:
        first, again = (server.call("/generate", TOGETHER) for _ in range(2))
    assert bits(first) == bits(again) == bits(each_alone(folder, ""))
    assert sum(each(again, "cached_tokens")) > sum(each(first, "cached_tokens"))
    right = each(first, "spec_num_correct_drafts")
    assert 0 < sum(right) < sum(each(first, "spec_num_proposed_drafts"))
    assert right == each(again, "spec_num_correct_drafts")


@pytest.mark.parametrize(("family", "drafter"), DRAFTERS if TEST_ALL else DRAFTERS[1:4])
def test_prefill_and_decode_apart_draft_as_one_server_does(checkpoint, drafting, family, drafter):
    """A drafter whose cache had not travelled would only be right less often."""
    folder, flags = checkpoint(family).folder, "--tp 2 " + drafting(drafter)
    body = TOGETHER | {"sampling_params": SAMPLING | {"temperature": 0.3}}
    with Pair("--model-path", folder, *f"{EXACT} {flags}".split()) as pair:
        _, apart = pair.start_both(CRAMPED, "").call(body)
    with serve(folder, f"{EXACT} {flags}") as server:
        whole = server.call("/generate", body)
    assert bits(apart) == bits(whole)
    # The decode server's first step has no drafts to check.
    for ours, theirs in zip(*(each(x, "spec_verify_ct") for x in [apart, whole]), strict=True):
        assert abs(ours - theirs) <= 2


@pytest.mark.parametrize(
    "layout", [GATHERED, *["--tp 4", "--tp 4 --moe-a2a-backend deepep"] * TEST_ALL]
)
@pytest.mark.parametrize(("family", "drafter"), DRAFTERS if TEST_ALL else DRAFTERS[1:])
def test_split_matrices_agree_with_the_oracle(checkpoint, drafting, family, drafter, layout):
    model = checkpoint(family)
    with serve(model.folder, f"{SMALL} {layout} {drafting(drafter)}", device="reference") as server:
        replies = server.call("/generate", TOGETHER)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        expected = model.logprobs(tuple(prompt + reply["output_ids"]))[len(prompt) - 1 :]
        scores = [value for value, *_ in reply["meta_info"]["output_token_logprobs"]]
        assert scores == pytest.approx(expected, abs=0.001)
    assert sum(each(replies, "spec_num_correct_drafts")) > 0


@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm5_next"])
def test_what_transformers_saves_agrees_with_it(checkpoint, tmp_path, family):
    """On four ranks, each of Qwen's key heads is on two."""
    model = checkpoint(family)
    load_oracle(tmp_path / "oracle", model.weights).save_pretrained(tmp_path)
    with serve(tmp_path, f"{SMALL} --tp 4", device="reference") as server:
        reply = server.generate(
            COMMON, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
        )
    scores = [value for value, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
    assert scores == pytest.approx(model.logprobs(tuple(COMMON)), abs=0.001)


@pytest.mark.parametrize(
    ("drafter", "method", "changes", "words"),
    [
        ("eagle3", "DSPARK", {}, "use --speculative-algorithm EAGLE3"),
        ("dspark", "EAGLE3", {}, "use --speculative-algorithm DSPARK"),
        ("eagle3", "EAGLE3", {"hidden_size": 64}, "the served model's is 32"),
        ("eagle3", "EAGLE3", {"vocab_size": 510}, "the served model's is 509"),
        ("eagle3", "EAGLE3", {"eagle_config": None}, "a model of 3 layers needs it"),
        ("eagle3", "EAGLE3", {"num_hidden_layers": 2}, "with one layer"),
        ("dspark", "DSPARK", {"dspark_config": {"target_layer_ids": [3]}}, "model's 3 layers"),
        ("dspark", "DSPARK", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ("dspark", "DSPARK", {"markov_head_type": "rnn"}, "only vanilla"),
    ],
)
def test_a_draft_model_that_does_not_suit_is_refused(
    checkpoint, tmp_path, drafter, method, changes, words
):
    write_config(tmp_path, DRAFTS[drafter] | NARROW | changes)
    flags = ["--speculative-algorithm", method, "--speculative-draft-model-path", tmp_path]
    result = run(
        "plan", "--model-path", checkpoint("qwen3_5_moe").folder, "--device", "cpu", *flags
    )
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_drafter_on_one_side_alone_is_named_first_and_briefly(checkpoint, drafting):
    with Pair("--model-path", checkpoint("v41").folder, *SMALL.split()) as pair:
        for reply in pair.start_both(decode=drafting("bundled")).call(TOGETHER, 500):
            assert "do not match: the drafter (--speculative-algorithm) is" in reply["message"]
            assert len(reply["message"]) < 1000


def test_a_model_may_name_its_own_folder_for_its_bundled_drafter(checkpoint):
    folder = checkpoint("v41").folder
    flags = ["--speculative-algorithm", "DSPARK", "--speculative-draft-model-path", f"{folder}/./"]
    result = run("plan", "--model-path", folder, "--device", "cpu", *flags)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", ["plan", "serve"])
def test_ngram_tables_need_the_tokenizer_that_they_were_trained_with(checkpoint, tmp_path, command):
    def refusal(*flags):
        flags = ["--device", "cpu", "--port", 0, "--skip-tokenizer-init", *flags]
        result = run(command, "--model-path", tmp_path, *flags)
        assert result.returncode == 2
        return result.stderr

    shutil.copytree(checkpoint("v41").folder, tmp_path, dirs_exist_ok=True)
    other = '{"engram_compressed_vocab_size": 7}'
    assert "tables were trained with 7" in refusal("--json-model-override-args", other)
    (tmp_path / "tokenizer.json").unlink()
    assert "n-gram tables need its tokenizer" in refusal()


def test_a_context_too_short_to_need_a_shortlist_gives_the_bits_of_a_longer_one(checkpoint):
    def run_with(context):
        wide = '--json-model-override-args {"candidate_topk_blocks":512,"candidate_block_size":2}'
        flags = f"--enable-deterministic-inference --context-length {context} {wide}"
        with serve(checkpoint("v41").folder, flags) as server:
            return bits(server.call("/generate", TOGETHER))

    assert run_with(256) == run_with(2048)
