"""Small tokenizers, trained with each model family's published pipeline."""

import base64
import functools
import itertools
import json

import tiktoken
from sample_texts import fuzzed_texts
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
LEAD = r"[^\r\n\p{L}\p{N}]?"
QWEN = "|".join([CONTRACTION, LEAD + r"\p{L}+", r"\p{N}", SYMBOLS, SPACES])
QWEN3_5 = "|".join(
    [CONTRACTION, LEAD + r"[\p{L}\p{M}]+", r"\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES]
)
LLAMA3 = "|".join([CONTRACTION, LEAD + r"\p{L}+", r"\p{N}{1,3}", SYMBOLS, SPACES])
CAPITAL, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
MINIMAX = "|".join(
    [
        f"{LEAD}{CAPITAL}*{SMALL}+{CONTRACTION}?",
        f"{LEAD}{CAPITAL}+{SMALL}*{CONTRACTION}?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        SPACES,
    ]
)
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI = "|".join(
    [
        r"[\p{Han}]+",
        f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?",
        f"{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?",
        r"\p{N}{1,3}",
        SYMBOLS,
        SPACES,
    ]
)
BYTES_ONLY = ByteLevel(add_prefix_space=False, use_regex=False)


def isolated(*patterns):
    return [Split(Regex(pattern), "isolated") for pattern in patterns]


PRE_TOKENIZERS = {
    "gpt2": [ByteLevel(add_prefix_space=False)],
    "prefix_space": [Digits(individual_digits=False), ByteLevel(add_prefix_space=True)],
    "smollm2": [Digits(individual_digits=True), ByteLevel(add_prefix_space=False)],
    "qwen": [*isolated(QWEN), BYTES_ONLY],
    "qwen3_5": [*isolated(QWEN3_5), BYTES_ONLY],
    "llama3_and_glm": [*isolated(LLAMA3), BYTES_ONLY],
    "minimax": [Split(Regex(MINIMAX), "removed", invert=True), BYTES_ONLY],
    "deepseek_v2": [
        *isolated(r"[\r\n]", r"\s?[A-Za-zµÀ-ÖØ-öø-ƺΑ-ωА-я]+", r"\s?[!-/:-~！-／：-～‘-‟　-。]+"),
        *isolated(r"\s+$", "[一-龥ࠀ-一가-퟿]+"),
        Digits(individual_digits=True),
        BYTES_ONLY,
    ],
    "deepseek_v3": [
        *isolated(r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+"),
        *isolated(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
        ),
        BYTES_ONLY,
    ],
}
ADDED_TOKENS = [
    AddedToken("<｜begin▁of▁sentence｜>", special=True),
    AddedToken("<|end|>", special=True),
    AddedToken("<|end|>!", special=True),
    AddedToken("<think>", normalized=True),
    AddedToken("nk>!", normalized=False),
    AddedToken("<é e\u0301>", normalized=False),
    AddedToken("<中 é>", normalized=True),
    AddedToken("<left>", lstrip=True),
    AddedToken("<right>", rstrip=True),
    AddedToken("wo_rd", single_word=True),
]
ADDED_TEXTS = [token.content for token in ADDED_TOKENS] + ["<中 e\u0301>"]


@functools.cache
def trained_model():
    """Trained on uncut text, so that any missing cut lets a merge through and shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTES_ONLY
    trainer = trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(fuzzed_texts(1000, seed=1), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def make_tokenizer(steps, nfc=False, ignore_merges=False):
    vocabulary, merges = trained_model()
    # Without its last merges, some tokens are reached only by ignoring merges.
    tokenizer = Tokenizer(models.BPE(vocabulary, merges[:-800], ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizers.NFC() if nfc else normalizers.Sequence([])
    tokenizer.pre_tokenizer = Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(ADDED_TOKENS)
    return tokenizer


def make_family(name):
    return make_tokenizer(
        PRE_TOKENIZERS[name], name in ["qwen", "qwen3_5", "minimax"], name == "llama3_and_glm"
    )


KIMI_SPECIALS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_calls_section_begin|>"}


def write_kimi(folder, specials=KIMI_SPECIALS):
    """Writes the trained vocabulary in Kimi's layout, and returns tiktoken's encoding of it."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = sorted(trained_model()[0].items(), key=lambda entry: entry[1])
    ranks = {bytes(byte_of[c] for c in token): rank for token, rank in vocabulary}
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(ranks) + i: {"content": s, "special": i < 3} for i, s in specials.items()}
    config = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return kimi_encoding(ranks, {id: token["content"] for id, token in added.items()})


def kimi_encoding(ranks, names):
    slots = range(len(ranks), len(ranks) + 256)
    specials = {names.get(id, f"<|reserved_token_{id}|>"): id for id in slots}
    return tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=specials)


def kimi_encode(encoding, text):
    """Encodes blocks of 400,000 characters, each cut after every 25,000 of one run."""
    ids = []
    for start in range(0, len(text), 400_000):
        block = text[start : start + 400_000]
        cuts, offset = [0], 0
        for _, run in itertools.groupby(block, str.isspace):
            end = offset + len(list(run))
            cuts += range(offset + 25_000, end, 25_000)
            offset = end
        for begin, end in itertools.pairwise([*cuts, len(block)]):
            ids += encoding.encode(block[begin:end], allowed_special="all")
    return ids
