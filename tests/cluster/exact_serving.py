"""Servers in deterministic mode, and the bits of their replies."""

import functools

from shoal_process import Server

FEW_TOKENS = {"5": 12, "6": 12, "7": 11}  # So the text repeats, and some drafts are right.
SAMPLING = {"sampling_seed": 1, "max_new_tokens": 30, "ignore_eos": True, "logit_bias": FEW_TOKENS}
SCORED = {"sampling_params": SAMPLING, "return_logprob": True, "top_logprobs_num": 2}
EXACT = ["--enable-deterministic-inference", "--context-length", 512]

MTP = "--speculative-algorithm NEXTN --disable-adaptive-speculation"
NGRAM = "--speculative-algorithm NGRAM --disable-adaptive-speculation"
LONG_DRAFTS = f"{MTP} --speculative-num-steps 6 --speculative-num-draft-tokens 7"
WHOLE_SUMS = "--tp 2 --attn-dp-size 2 --moe-dense-tp-size 1 --moe-a2a-backend deepep"


def serve(folder, flags, **options):
    common = ["--skip-tokenizer-init", "--cpu-threads", 1, "--enable-metrics"]
    return Server(folder, *common, *EXACT, *flags.split(), **options)


def bits(replies):
    keys = ["output_token_logprobs", "output_top_logprobs"]
    return [[reply["meta_info"][key] for key in keys] for reply in replies]


def total(replies, key):
    return sum(reply["meta_info"].get(key, 0) for reply in replies)


def each_alone(folder, flags, prompts):
    return bits_alone(folder, flags, tuple(map(tuple, prompts)))


@functools.cache
def bits_alone(folder, flags, prompts):
    with serve(folder, flags + " --disable-radix-cache") as server:
        return bits(server.call("/generate", SCORED | {"input_ids": ids}) for ids in prompts)
