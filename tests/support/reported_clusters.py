"""The flags of two public SGLang bug reports, with only sizes, addresses and devices changed."""

import contextlib
import random
import struct
from concurrent.futures import ThreadPoolExecutor

from narrow_models import MODELS
from nodes import Cluster, free_port
from scrape import Scrape
from shoal_process import Server
from small_checkpoints import write_checkpoint

KIMI = """--trust-remote-code --moe-dense-tp-size 1 --enable-dp-lm-head --enable-dp-attention
    --enable-deepep-moe --decode-log-interval 1 --disable-radix-cache
    --disable-shared-experts-fusion --enable-two-batch-overlap --enable-eplb --tp-size 4 --dp-size 4
    --eplb-rebalance-num-iterations 3 --tbo-min-tokens 2"""
KIMI_PREFILL = f"""{KIMI} --deepep-mode normal --disable-cuda-graph --max-running-requests 64
    --ep-dispatch-algorithm dynamic --eplb-algorithm deepseek --ep-num-redundant-experts 4
    --max-total-tokens 4096 --mem-fraction-static 0.849"""
KIMI_DECODE = f"""{KIMI} --deepep-mode low_latency --cuda-graph-max-bs 4 --max-running-requests 64
    --ep-num-redundant-experts 8 --mem-fraction-static 0.6"""
V32 = """--tp-size 4 --mem-fraction-static 0.80 --trust-remote-code --schedule-policy fcfs
    --decode-log-interval 1 --context-length 1280 --dist-timeout 3600 --watchdog-timeout 3600
    --disaggregation-transfer-backend mooncake --kv-cache-dtype fp8_e4m3 --cuda-graph-bs 1 2 4 8 12
    --max-running-requests 64 --chunked-prefill-size 64 --schedule-conservativeness 3.333
    --tokenizer-worker-num 1 --tool-call-parser deepseekv32 --reasoning-parser deepseek-v3
    --disable-custom-all-reduce"""
ENVIRONMENT = {
    "MC_TE_METRIC": "1",
    "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "480",
    "SGLANG_JIT_DEEPGEMM_FAST_WARMUP": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}
# Prefill, decode, and the plain server. Tensor parallelism has bits of its own, so it keeps that.
CLUSTERS = {
    "kimi": (KIMI_PREFILL, KIMI_DECODE, "--cpu-threads 1"),
    "v32": (V32, V32, "--tp 4 --kv-cache-dtype fp8_e4m3"),
}


def answers(server):
    draw = random.Random(8)
    prompts = [[draw.randrange(509) for _ in range(draw.randint(1, 100))] for _ in range(48)]

    def ask(seed, prompt):
        sampling = {"temperature": 1, "sampling_seed": seed, "max_new_tokens": 12}
        fields = {"return_logprob": True, "logprob_start_len": 0}
        meta = server.generate(prompt, sampling | {"ignore_eos": True}, **fields)["meta_info"]
        scores = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        # They are FP32. SGLang's router rewrites them as doubles, and may change the 16th digit.
        return [(score and struct.pack("f", score), token) for score, token, _ in scores]

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(ask, range(len(prompts)), prompts))


def expect_one_servers_answers(folder, name, start_router):
    write_checkpoint(folder, MODELS[name])
    *sides, plain = (
        f"{flags} --enable-deterministic-inference".split() for flags in CLUSTERS[name]
    )
    with Server(folder, "--skip-tokenizer-init", *plain) as server:
        expected = answers(server)

    port = free_port()
    common = ["--model-path", folder, "--enable-metrics", "--disaggregation-bootstrap-port", port]
    with contextlib.ExitStack() as stack:
        leaders = []
        for role, flags in zip(["prefill", "decode"], sides, strict=True):
            cluster = stack.enter_context(Cluster(*common, "--disaggregation-mode", role, *flags))
            cluster.start(1, env=ENVIRONMENT)
            leaders.append(cluster.start(0, env=ENVIRONMENT))
        prefill, decode = (leader.await_ready() for leader in leaders)
        workers = ["--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url]
        assert answers(stack.enter_context(start_router(*workers))) == expected
        for leader in leaders if name == "kimi" else []:
            assert Scrape(leader)("num_overlapped_steps_total") > 0
            assert Scrape(leader)("eplb_moved_experts_total") > 0
