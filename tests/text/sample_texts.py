"""Text to train tokenizers on and to compare them with."""

import random

PROSE = [
    "The quick brown fox doesn't jump; it's 3.14159 o'clock and WE'LL SEE, won't we? I'M Sure.",
    "深度求索发布了新模型，参数量为6710亿。月之暗面的Kimi很聪明！漢字とひらがなとカタカナ。",
    "Привет, мир! Γειά σου κόσμε. مرحبا بالعالم ١٢٣٤ שלום עולם नमस्ते दुनिया १२३ สวัสดีชาวโลก",
    "한국어 문장과 \u1112\u1161\u11ab\u1100\u1173\u11af 자모. Việt cafe\u0301, A\u030a, \u212b",
    "q\u0307\u0323 \u1e0b\u0323 \u0958 \ufb01 ǅ ʰello Straße İstanbul it'ſ ①½Ⅳ x²",
    "👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️ 🎉🎉🎉 𠮷野家 𝔘𝔫𝔦",
    'def parseHTTPResponse(x):\n\tif x >= 1000000:\r\n        return {"a": [1, 2]}  # ok\n\n\n',
    "#include <vector>\nint main() { std::cout << a->b[0] << '\\n'; }   \n",
    "  lead   and   trail   1  22\n \n\t\u00a0\u2003\u3000x\u0085y\u2028z\x1c\x1f \x0b\x0c.  ",
    "\x00\x01\x7f\ufeff\ufffd\u200b https://example.com/a_b?q=1&r=%20 $1,234.50",
]


def fuzzed_texts(count, extra=(), seed=0):
    """Slices of prose, runs, stray characters and `extra` strings, joined at random."""
    rng = random.Random(seed)
    alphabet = sorted(set("".join(PROSE)))

    def fragment():
        kind = rng.randrange(5)
        if kind == 0:
            return rng.choice(" \n\t\r0aA!") * rng.randint(1, 9)
        if kind == 1:
            return "".join(rng.choices(alphabet, k=rng.randint(1, 6)))
        if kind == 2 and extra:
            token = rng.choice(extra)
            return token if rng.random() < 0.8 else token[: rng.randrange(len(token))]
        text = rng.choice(PROSE)
        start = rng.randrange(len(text))
        return text[start : start + rng.randint(1, 20)]

    return ["".join(fragment() for _ in range(rng.randint(1, 12))) for _ in range(count)]
