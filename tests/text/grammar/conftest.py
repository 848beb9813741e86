import pytest
from schema_probe import running_probe
from tokenizers import Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel

# Like a real vocabulary's, these run across the ends of strings, escapes, numbers and counts.
WORDS = ['{"', '":', '": ', '": "', '", "', '",', '"}', '"]', '""', "},", "]}", "[]", "{}", ", "]
WORDS += ["ab", "abc", 'a"', 'b",', '"a', '"a":', "\\n", '\\"', "\\\\", "\\u00", "é", "深", "a深"]
WORDS += ["10", "00", "1.", ".5", "0,", "1]", "e-", "true", "null", "\n  ", "a" * 5, "a" * 20]
WORDS += ["</", ".</", ">\n", "\n</", "</arg_value>", "</parameter>"]


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    splitter = ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {letter: i for i, letter in enumerate(sorted(ByteLevel.alphabet()))}
    merges = []
    for word in WORDS:
        [(letters, _)] = splitter.pre_tokenize_str(word)
        for end in range(2, len(letters) + 1):
            if letters[:end] not in vocabulary:
                vocabulary[letters[:end]] = len(vocabulary)
                merges.append((letters[: end - 1], letters[end - 1]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    with running_probe(folder) as running:
        yield running
