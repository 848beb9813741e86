"""A NaN in a checkpoint is refused by name, or fails only the requests that meet it."""

import pytest
import torch
from damage import spoil
from raw_http import IDLE
from shoal_process import Server, eventually, run
from small_checkpoints import write_checkpoint
from small_configs import with_mtp

BAD = 13
SAMPLING = {"max_new_tokens": 4, "temperature": 0, "logit_bias": {str(BAD): -100}}
FLAGS = ["--skip-tokenizer-init", "--cpu-threads", 1, "--enable-deterministic-inference"]


@pytest.mark.parametrize(
    ("family", "name", "value", "flags"),
    [
        ("v3", "2.mlp.gate.e_score_correction_bias", torch.nan, ""),
        ("v3", "2.mlp.gate.weight", -torch.inf, ""),
        ("qwen2", "0.self_attn.k_proj.bias", torch.inf, ""),
        ("v3_fp8", "2.mlp.experts.9.up_proj.weight_scale_inv", torch.inf, ""),
        ("v3", "2.mlp.experts.9.down_proj.weight", torch.nan, "--quantization int4"),
        ("v3", "1.mlp.experts.9.down_proj.weight", torch.nan, ""),
        ("v3", "0.self_attn.q_b_proj.weight", torch.inf, ""),
        ("glm5_fp8", "0.self_attn.indexer.wk.weight", torch.nan, ""),
        ("v32", "0.self_attn.indexer.weights_proj.weight", torch.nan, ""),
        ("v3", "3.eh_proj.weight", torch.nan, "--speculative-algorithm NEXTN"),
    ],
)
def test_a_bad_weight_is_refused_by_name(tmp_path, family, name, value, flags):
    write_checkpoint(tmp_path, with_mtp(family) if "NEXTN" in flags else family)
    spoil(tmp_path, "model.layers." + name, value)
    result = run("serve", tmp_path, "--device", "cpu", "--port", 0, *FLAGS, *flags.split())
    assert result.returncode == 2, result.stderr
    assert f"model.layers.{name} holds a NaN or an infinity" in result.stderr


def test_a_bad_token_harms_no_request_that_shares_or_reuses_its_pages(tmp_path):
    write_checkpoint(tmp_path, "v3")
    spoil(tmp_path, "model.embed_tokens.weight", index=BAD)
    with Server(tmp_path, *FLAGS, "--page-size", 16, "--max-total-tokens", 256) as server:
        for turn, new_tokens in enumerate([4, 0] * 4):
            prefix = list(range(20 + turn, 55 + turn))
            sound = [*prefix, 5]
            expected = server.generate(sound, SAMPLING, cache_salt="apart")["output_ids"]
            bad = {"input_ids": [*prefix, BAD], "sampling_params": {"max_new_tokens": new_tokens}}
            assert server.status("/generate", bad) == (500 if new_tokens else 200)
            assert server.generate(sound, SAMPLING)["output_ids"] == expected
            server.wait_for_load(**IDLE)
            assert server.status("/health") == 200
        eventually(lambda: any("failed, because its logits are NaN" in line for line in server.log))


def test_a_server_whose_requests_all_fail_is_not_healthy(tmp_path):
    write_checkpoint(tmp_path, "v3")
    spoil(tmp_path, "lm_head.weight")
    with Server(tmp_path, *FLAGS, "--skip-self-check") as server:
        assert "NaN" in server.call("/generate", {"input_ids": [1]}, 500)["message"]
        eventually(lambda: server.status("/health") == 503)
        assert "NaN" in server.call("/health_generate", status=503)["message"]
        eventually(lambda: any("/health gives 503" in line for line in server.log))
        assert server.process.poll() is None
