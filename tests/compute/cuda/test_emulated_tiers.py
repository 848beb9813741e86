"""The prefix cache's tiers, through `shoal serve` on an emulated GPU."""

import pytest
from gpus import EMULATED_PROGRAM, GPU_CONFIG, machine
from scrape import Scrape
from shoal_process import SANITIZED, Server, eventually, write_config

pytestmark = pytest.mark.skipif(SANITIZED, reason="the emulator takes minutes under sanitizers")

FLAGS = """--load-format dummy --skip-tokenizer-init --skip-self-check --enable-metrics
--enable-deterministic-inference --max-running-requests 2 --cuda-graph-bs 1 --max-total-tokens 320
--enable-hierarchical-cache --hicache-ratio 3 --hicache-storage-backend file"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_pages_from_the_host_and_from_disk_give_the_same_bits(tmp_path, ranks):
    config = GPU_CONFIG | {"max_position_embeddings": 320, "first_k_dense_replace": 2}
    env = machine(SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(tmp_path))
    options = {"device": "cuda", "program": EMULATED_PROGRAM, "env": env}
    with Server(write_config(tmp_path, config), *FLAGS.split(), "--tp", ranks, **options) as server:

        def ask(prompt):
            sampling = {"max_new_tokens": 3, "ignore_eos": True}
            return server.generate(prompt, sampling, return_logprob=True)["meta_info"]

        prompt = [3 + i * i % 89 for i in range(260)]
        computed = ask(prompt)
        eventually(lambda: Scrape(server)("backuped_tokens_total") == 256)
        ask([5] * 130)
        from_host = ask(prompt)
        ask([6] * 130)
        eventually(lambda: server.status("/flush_cache") == 200)
        from_disk = ask(prompt)
    assert from_host["cached_tokens_details"] == {"device": 128, "host": 128, "storage": 0}
    assert from_disk["cached_tokens_details"] == {"device": 0, "host": 0, "storage": 256}
    for reply in [from_host, from_disk]:
        assert reply["output_token_logprobs"] == computed["output_token_logprobs"]
