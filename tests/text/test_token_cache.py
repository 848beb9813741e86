"""Reusing earlier work changes no token."""

import contextlib
import random

import pytest
from sample_texts import fuzzed_texts
from tokenizer_families import (
    ADDED_TEXTS,
    BYTES_ONLY,
    KIMI_SPECIALS,
    PRE_TOKENIZERS,
    kimi_encode,
    make_family,
    write_kimi,
)
from tokenizers import Regex, Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

FOLLOWERS = [" ", "\n", ",", "，", "。"]
BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]


def save(oracle, folder):
    folder.mkdir(exist_ok=True)
    oracle.save(str(folder / "tokenizer.json"))
    return folder


def turns(draw, added):
    """Texts that each grow, cut or edit an earlier one. Some have long runs with no added token."""
    texts = [""]
    for _ in range(30):
        earlier = draw.choice(texts[-3:])
        extra = draw.choice([added, FOLLOWERS])
        more = "".join(fuzzed_texts(draw.choice([1, 20, 60]), extra, draw.random()))
        place = draw.randint(0, len(earlier))
        edits = [
            earlier + more,
            earlier[:place] + more,
            earlier[:place] + more[:1] + earlier[place:],
        ]
        texts += draw.choices(edits, [4, 1, 1])
    return texts


def assert_turns_encode_alike(probe, folder, added, encode):
    total = 0
    for text in turns(random.Random(folder.name), added):
        reply = probe("encode cached", folder, runs=[{"text": text}])
        assert reply["ids"] == encode(text)
        total += len(reply["ids"])
    assert reply["reused"] > total / 3


@pytest.mark.parametrize("family", PRE_TOKENIZERS)
def test_each_familys_turns_encode_as_tokenizers_does(probe, tmp_path, family):
    oracle = make_family(family)
    folder = save(oracle, tmp_path / family)
    assert_turns_encode_alike(probe, folder, ADDED_TEXTS, lambda text: oracle.encode(text).ids)


def test_kimis_turns_encode_as_tiktoken_does(probe, tmp_path):
    (folder := tmp_path / "kimi").mkdir()
    encoding = write_kimi(folder)
    added = list(KIMI_SPECIALS.values())
    assert_turns_encode_alike(probe, folder, added, lambda text: kimi_encode(encoding, text))
    for text in ["ab cd " * 70_000, "ab cd " * 70_001, "a " * 2000 + "b" * 30_000 + " c"]:
        ids = probe("encode cached", folder, runs=[{"text": text}])["ids"]
        assert ids == kimi_encode(encoding, text)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen"])
def test_the_same_bytes_under_other_marks_get_their_own_tokens(probe, tmp_path, family):
    save(make_family(family), tmp_path)
    draw = random.Random(0)
    runs = [{"text": text} for text in fuzzed_texts(300, ADDED_TEXTS)]
    seen = set()
    for _ in range(60):
        run = draw.choice(runs)
        mark = draw.choice(["literal", "apart"])
        run[mark] = not run.get(mark)
        reply = probe("encode cached", tmp_path, runs=runs)
        assert reply["ids"] == probe("encode runs", tmp_path, runs=runs)
        seen.add(tuple(reply["ids"]))
    assert len(seen) > 10
    assert reply["reused"] > 10 * len(reply["ids"])


@pytest.mark.parametrize("family", PRE_TOKENIZERS)
def test_a_text_with_no_added_token_is_encoded_again_only_near_its_end(probe, tmp_path, family):
    save(make_family(family), tmp_path)
    text = "".join(fuzzed_texts(1000))
    first = probe("encode cached", tmp_path, runs=[{"text": text}])
    second = probe("encode cached", tmp_path, runs=[{"text": text + "more"}])
    assert first["reused"] == 0
    assert second["reused"] > 0.9 * len(first["ids"])


def count_sound_cuts(probe, folder, oracle, texts):
    def words(text):
        return [word for word, _ in oracle.pre_tokenizer.pre_tokenize_str(text)]

    count = 0
    for text in texts:
        data = text.encode()
        for cut in probe("word ends", folder, text=text):
            assert words(data[:cut].decode()) + words(data[cut:].decode()) == words(text), (
                text,
                cut,
            )
            count += 1
    return count


@pytest.mark.parametrize("family", PRE_TOKENIZERS)
def test_each_family_is_cut_only_where_its_words_stay_the_same(probe, tmp_path, family):
    oracle = make_family(family)
    texts = fuzzed_texts(300, FOLLOWERS)
    assert count_sound_cuts(probe, save(oracle, tmp_path), oracle, texts) > 200


def random_pattern(draw, depth=2):
    def item():
        if draw.random() < 0.12:
            return draw.choice([r"(?!\S)", "(?=a)", "(?!,)", "(?=b )", "(?<=a)", "$", "^", r"\b"])
        if depth > 0 and draw.random() < 0.2:
            opening = draw.choice(["(", "(?:", "(?i:", "(?>"])
            atom = opening + random_pattern(draw, depth - 1) + ")"
        else:
            atom = draw.choice([*"aab1 ,.", r"\s", r"\n", r"\p{L}", "[a,]", r"[^\sb]", r"\x{3002}"])
        return atom + draw.choice(["", "", "", "+", "+", "*", "?", "{2}", "{0,2}", "+?", "++"])

    def sequence():
        return "".join(item() for _ in range(draw.randint(1, 3)))

    return "|".join(sequence() for _ in range(draw.randint(1, 3)))


def random_regex(draw):
    while True:
        with contextlib.suppress(Exception):  # Oniguruma does not repeat a bare assertion.
            return Regex(random_pattern(draw))


def test_any_pattern_is_cut_only_where_its_words_stay_the_same(probe, tmp_path):
    draw = random.Random(0)
    count = 0
    for number in range(1000):
        steps = [
            Split(
                random_regex(draw),
                draw.choices(BEHAVIORS, [8, 3, 1, 1, 1])[0],
                invert=draw.random() < 0.3,
            )
            for _ in range(draw.randint(1, 2))
        ]
        last = draw.choice([BYTES_ONLY, BYTES_ONLY, ByteLevel(add_prefix_space=True)])
        oracle = Tokenizer(models.BPE())
        oracle.pre_tokenizer = Sequence([*steps, last])
        oracle.decoder = decoders.ByteLevel()
        texts = ["".join(draw.choices([*"aaAb1", *FOLLOWERS], k=40)) for _ in range(6)]
        count += count_sound_cuts(probe, save(oracle, tmp_path / str(number)), oracle, texts)
    assert count > 2000
