"""DeepSeek-V4.1's tensors and tokenizer, and the DSpark drafter that it and some V4s bundle."""

import functools
import itertools
import re

import tokenizers
import torch
import v4_checkpoints as v4
from tokenizers import normalizers


@functools.cache
def tokenizer():
    """Its 509 tokens have many that differ only in case, accents, width or spacing."""
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    stems = [
        "the",
        "été",
        "\uff21b",
        "İs",
        "straße",
        "ΟΔΟΣ",
        "한",
        "ﬁn",
        "x \t y",
        "\u00a0",
        "\u0301",
        "कि",
    ]
    forms = itertools.product(
        stems, [str, str.upper, str.title], ["", " ", "\n"], ["", "  ", "\u3000"]
    )
    words = (before + case(stem) + after for stem, case, before, after in forms)
    tokens = [*sorted(spell.alphabet()), *(spell.pre_tokenize_str(word)[0][0] for word in words)]
    vocab = {token: i for i, token in enumerate([*dict.fromkeys(tokens)][:509])}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    made.pre_tokenizer, made.decoder = spell, tokenizers.decoders.ByteLevel()
    made.add_special_tokens([f"<|{i}|>" for i in range(len(vocab), 509)])
    return made


def classes_of(vocabulary):
    """By the rule that SGLang applies, with the tokenizers library's own normalizers."""
    steps = ["NFKC", "NFD", "StripAccents", "Lowercase"]
    fold = normalizers.Sequence([getattr(normalizers, step)() for step in steps])
    names = []
    for token in range(vocabulary.get_vocab_size()):
        text = vocabulary.decode([token], skip_special_tokens=False)
        name = re.sub(r"[ \t\r\n]+", " ", fold.normalize_str(text))
        name = name if name == " " else normalizers.Strip().normalize_str(name)
        names.append(vocabulary.id_to_token(token) if "\ufffd" in text else name or text)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return [numbers[name] for name in names]


@functools.cache
def token_classes():
    return torch.tensor(classes_of(tokenizer()))


def long_range(w, at, layer):
    c = w.config
    width, keys = c["head_dim"], c["index_head_dim"]
    if layer in c["kv_source_layer_ids"]:
        for name in ["wkv", "wgate"][: c["compress_ratios"][layer]]:
            w.matrix(at + "compressor." + name, width, w.hidden)
        w.gain(at + "compressor.norm", width)
        w.matrix(at + "indexer.wk", keys, width)
        w.gain(at + "indexer.k_norm", keys)
    if layer in c["index_source_layer_ids"]:
        w.matrix(at + "indexer.wq_b", c["index_n_heads"] * keys, c["q_lora_rank"])
        w.matrix(at + "indexer.weights_proj", c["index_n_heads"], w.hidden)


def engram(w, at, rows):
    c = w.config
    width, streams = c["engram_head_dim"], c["hc_mult"]
    w[at + "embed.weight"] = (20 * w.random(rows, width)).to(torch.float8_e4m3fn)
    powers = torch.randint(-6, -3, (rows, width // 32), generator=w.generator)
    w[at + "embed.scale"] = powers.float().exp2().to(torch.float8_e8m0fnu)
    hashes = (c["engram_max_ngram_size"] - 1) * c["engram_n_heads"]
    w.matrix(at + "wkv", (streams + 1) * w.hidden, hashes * width)
    for name in ["q_weight", "k_weight"]:
        w[at + name] = (1 + 0.2 * w.random(streams, w.hidden)).bfloat16()


def dspark(w):
    c = w.config
    stages, rank = len(c["dspark_target_layer_ids"]), c["dspark_markov_rank"]
    w.config = c | {"n_routed_experts": c.get("dspark_n_routed_experts", c["n_routed_experts"])}
    for stage in range(stages):
        v4.layer(w, f"mtp.{stage}.", 0, False)
    w.config, last = c, f"mtp.{stages - 1}."
    w.matrix("mtp.0.main_proj", w.hidden, stages * w.hidden)
    w.gain("mtp.0.main_norm", w.hidden)
    v4.ending(w, last)
    w.matrix(last + "markov_head.embed", c["vocab_size"], rank, 4)
    w.matrix(last + "markov_head.head", c["vocab_size"], rank)


def fill(w):
    c = w.config
    w.matrix("embed", c["vocab_size"], w.hidden, 16)
    for layer in range(c["num_hidden_layers"]):
        v4.layer(w, f"layers.{layer}.", 0, False)
        long_range(w, f"layers.{layer}.attn.", layer)
    for layer, rows in zip(c["engram_layer_ids"], c["engram_num_embeddings"], strict=True):
        engram(w, f"layers.{layer}.engram.", rows)
    w.gain("norm", w.hidden)
    w.matrix("head", c["vocab_size"], w.hidden, 1.5)
    if "dspark_block_size" in c:
        dspark(w)
    for name in ["layers.0.ffn.gate.bias_vl", "vision.norm.weight", "image_start"]:
        w[name] = torch.full([c["n_routed_experts"]], torch.nan)  # Only images use these.
    for name in list(w):
        if name.endswith(".attn.wq_b.weight"):  # No norm brings these queries back to size.
            w[name] /= 2
        if "hc_head" in name:
            del w[name]


def published(folder, config):
    """Writes the tokenizer, and gives the config inside its wrapper."""
    tokenizer().save(str(folder / "tokenizer.json"))
    text = config | {"model_type": "deepseek_v41_text"}
    text["engram_compressed_vocab_size"] = int(token_classes().max()) + 1
    whole = {key: text.pop(key) for key in ["quantization_config"] if key in text}
    return whole | {"model_type": "deepseek_v41", "text_config": text}
