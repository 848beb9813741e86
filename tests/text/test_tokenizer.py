"""The tokenizer gives exactly what `tokenizers`, transformers and tiktoken give."""

import json
import random
import unicodedata

import pytest
import tokenizers
from default_model import download_tokenizer
from sample_texts import PROSE, fuzzed_texts
from text_probe import ShoalError
from tokenizer_families import (
    ADDED_TEXTS,
    BYTES_ONLY,
    KIMI_SPECIALS,
    PRE_TOKENIZERS,
    kimi_encode,
    make_family,
    make_tokenizer,
    write_kimi,
)
from tokenizers import Regex, processors
from tokenizers.pre_tokenizers import Split
from transformers import AutoTokenizer

TEXTS = ["", *PROSE, *fuzzed_texts(400, ADDED_TEXTS)]
BOS, EOS = ADDED_TEXTS[:2]


def save(oracle, folder, **config):
    oracle.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def assert_encodes_alike(probe, folder, oracle, texts=TEXTS):
    for text in texts:
        assert (
            probe("encode", folder, text=text) == oracle.encode(text, add_special_tokens=False).ids
        ), text[:200]


@pytest.mark.parametrize("family", PRE_TOKENIZERS)
def test_each_family_encodes_as_tokenizers_does(probe, tmp_path, family):
    oracle = make_family(family)
    assert_encodes_alike(probe, save(oracle, tmp_path), oracle)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_every_split_behaviour_cuts_as_tokenizers_does(probe, tmp_path, behavior, invert):
    for number, pattern in enumerate([".", Regex(r"[\sa-e]"), Regex(r"\d*"), Regex(r"(?=\s)")]):
        oracle = make_tokenizer([Split(pattern, behavior, invert), BYTES_ONLY])
        (folder := tmp_path / str(number)).mkdir()
        assert_encodes_alike(probe, save(oracle, folder), oracle, TEXTS[:60])


def test_decoding_repairs_broken_characters_as_tokenizers_does(probe, tmp_path):
    oracle = make_family("qwen")
    save(oracle, tmp_path)
    size = oracle.get_vocab_size()
    assert probe("describe", tmp_path)["size"] == size
    rng = random.Random(0)
    pools = [range(256), range(size), range(size - 12, size + 3)]
    for _ in range(2000):
        ids = [rng.choice(rng.choices(pools, [6, 2, 1])[0]) for _ in range(rng.randrange(12))]
        skip = rng.random() < 0.5
        ours = probe("decode", tmp_path, ids=ids, skip_special_tokens=skip)
        assert ours == oracle.decode(ids, skip_special_tokens=skip), ids


def test_nfc_composes_as_python_does(probe, tmp_path):
    save(make_family("qwen"), tmp_path)
    composed = [chr(c) for c in range(0x30000) if unicodedata.normalize("NFD", chr(c)) != chr(c)]
    alphabet = sorted(set(unicodedata.normalize("NFD", "".join(composed[:1500]))))
    alphabet += "\u1100\u1161\u11a7\u11a8가" * 8
    for text in ["".join(composed), "".join(random.Random(0).choices(alphabet, k=30_000))]:
        ids = probe("encode", tmp_path, text=text)
        assert probe("decode", tmp_path, ids=ids) == unicodedata.normalize("NFC", text)


def test_the_published_smollm2_tokenizer_agrees(probe):
    folder = download_tokenizer()
    oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [*PROSE, *fuzzed_texts(400, ["<|im_start|>", "<|im_end|>", "\x04\x06"])]
    assert_encodes_alike(probe, folder, oracle, texts)
    assert probe("describe", folder) == {"size": 49152, "eos": oracle.token_to_id("<|im_end|>")}


# Quadratic work on any of these would take hours.
@pytest.mark.parametrize("family", ["qwen", "deepseek_v2"])
def test_a_megabyte_of_one_kind_of_character_is_encoded_whole(probe, tmp_path, family):
    save(make_family(family), tmp_path)
    for text in ["a" * 10**6, " " * 10**6 + "1", "x" + "\u0301" * 250_000 + "\u0316" * 250_000]:
        ids = probe("encode", tmp_path, text=text)
        assert sorted(probe("decode", tmp_path, ids=ids)) == sorted(text)


def test_long_words_merge_as_in_tokenizers(probe, tmp_path):
    oracle = make_family("deepseek_v3")
    texts = ["a" * 30_001, " " * 30_001 + "x", "\n " * 9000, "深度" * 9000]
    assert_encodes_alike(probe, save(oracle, tmp_path), oracle, texts)


def test_older_files_with_joined_merges_and_a_byte_order_mark_load(probe, tmp_path):
    oracle = make_family("gpt2")
    file = json.loads(oracle.to_str())
    file["model"]["merges"] = [" ".join(merge) for merge in file["model"]["merges"]]
    del file["model"]["type"]
    (tmp_path / "tokenizer.json").write_text(
        json.dumps(file, indent=1), "utf-8-sig", newline="\r\n"
    )
    assert_encodes_alike(probe, tmp_path, oracle, PROSE)


@pytest.mark.parametrize("template", ["$A", f"{BOS} $A", f"{BOS} {BOS} $A {EOS}"])
def test_special_tokens_are_added_as_transformers_adds_them(probe, tmp_path, template):
    oracle = make_family("llama3_and_glm")
    specials = [(token, oracle.token_to_id(token)) for token in (BOS, EOS)]
    oracle.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing(template, None, specials)]
    )
    extra = {oracle.get_vocab_size(): {"content": "<extra>", "special": True}}
    config = {"bos_token": BOS, "eos_token": EOS, "add_bos_token": True}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": extra}
    auto = AutoTokenizer.from_pretrained(save(oracle, tmp_path, **config))
    for text in ["", f"{BOS}hello<extra>"]:
        for add in (False, True):
            ours = probe("encode", tmp_path, text=text, add_special_tokens=add)
            assert ours == auto.encode(text, add_special_tokens=add)
    assert probe("describe", tmp_path) == {"size": len(auto), "eos": auto.eos_token_id}


@pytest.mark.parametrize("add_bos", [False, True])
def test_deepseek_gets_the_bos_that_its_configuration_asks_for(probe, tmp_path, add_bos):
    oracle = make_family("deepseek_v3")
    oracle.post_processor = processors.ByteLevel()
    bos = {"__type": "AddedToken", "content": BOS}
    save(
        oracle, tmp_path, tokenizer_class="LlamaTokenizerFast", add_bos_token=add_bos, bos_token=bos
    )
    ours = probe("encode", tmp_path, text="hello", add_special_tokens=True)
    assert ours == oracle.encode(BOS * add_bos + "hello").ids


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("model/type", "Unigram", "model Unigram is not supported"),
        ("model/byte_fallback", True, "SentencePiece"),
        ("model/dropout", 0.1, "dropout is not supported"),
        ("model/merges", [["no", "such"]], "is malformed"),
        ("model/vocab", {"a": 10**12}, "token id 1000000000000"),
        ("normalizer", {"type": "Lowercase"}, "Lowercase is not supported"),
        ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace is not supported"),
        ("pre_tokenizer", None, "no ByteLevel"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing is not supported"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(probe, tmp_path, path, value, message):
    file = json.loads(make_family("gpt2").to_str())
    parent, _, key = path.rpartition("/")
    (file[parent] if parent else file)[key] = value
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    with pytest.raises(ShoalError, match=f"tokenizer.json.*{message}"):
        probe("describe", tmp_path)


def test_a_missing_or_cut_file_is_named(probe, tmp_path):
    with pytest.raises(ShoalError, match="neither tokenizer.json nor tiktoken.model"):
        probe("describe", tmp_path)
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(ShoalError, match="SentencePiece"):
        probe("describe", tmp_path)
    (tmp_path / "tokenizer.json").write_text(make_family("gpt2").to_str()[:5000])
    with pytest.raises(ShoalError, match="tokenizer.json is malformed.*download"):
        probe("describe", tmp_path)


def test_kimi_encodes_and_decodes_as_tiktoken_does(probe, tmp_path):
    oracle = write_kimi(tmp_path)
    specials = [*KIMI_SPECIALS.values(), f"<|reserved_token_{oracle.n_vocab - 1}|>"]
    for text in ["", *PROSE, *fuzzed_texts(600, specials)]:
        ids = kimi_encode(oracle, text)
        assert probe("encode", tmp_path, text=text, add_special_tokens=True) == ids, text
        assert probe("decode", tmp_path, ids=ids[::2]) == oracle.decode(ids[::2])
    eos = oracle.encode_single_token("[EOS]")
    assert probe("describe", tmp_path) == {"size": oracle.n_vocab, "eos": eos}
    markers = kimi_encode(oracle, "<|im_end|><|tool_calls_section_begin|>")
    assert probe("decode", tmp_path, ids=markers, skip_special_tokens=True) == KIMI_SPECIALS[11]


@pytest.mark.parametrize(
    "text",
    ["a 1" + "000" * 17_000, "x" + "\x1c" + " " * 25_003 + "y", "a " * 199_999 + "[EOS]"],
    ids=["word", "spaces", "block"],
)
def test_kimi_cuts_long_input_where_its_class_does(probe, tmp_path, text):
    oracle = write_kimi(tmp_path)
    assert kimi_encode(oracle, text) != oracle.encode(text, allowed_special="all")
    assert probe("encode", tmp_path, text=text) == kimi_encode(oracle, text)


def test_a_tiktoken_file_may_have_crlf_but_not_be_cut(probe, tmp_path):
    oracle = write_kimi(tmp_path)
    file = tmp_path / "tiktoken.model"
    lines = file.read_bytes().splitlines()
    file.write_bytes(b"\n".join(lines[:1000]))
    with pytest.raises(ShoalError, match="tiktoken.model has 1000 tokens"):
        probe("describe", tmp_path)
    file.write_bytes(b"\n".join(lines[:1000])[:-1])
    with pytest.raises(ShoalError, match="tiktoken.model line 1000 is not"):
        probe("describe", tmp_path)
    file.write_bytes(b"\r\n".join(lines))
    assert probe("encode", tmp_path, text=PROSE[0]) == oracle.encode(PROSE[0])
