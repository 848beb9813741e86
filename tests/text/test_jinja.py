"""Templates give what jinja2 gives, set up as transformers sets it up, or both fail."""

import json
import random
from pathlib import Path

import pytest
from sample_texts import fuzzed_texts
from text_probe import ShoalError
from transformers.utils.chat_template_utils import render_jinja_template

MESSAGES = [{"role": "user", "content": "hi"}]
VARIABLES = {
    "n": 3,
    "big": 2**64 - 1,
    "floats": [1.0, -0.0, 0.1, 1e15, 1e16, 1e-4, 1e-5, 123456789.125, 1e300, 5e-324],
    "text": "  héllo  World 世界\n",
    "awkward": '\x1f<"a\\b"> \'\x00\x08\x0c\x7f é😀\u2028\t\r\n\u3000',
    "words": ["b", "a", "C", "A"],
    "nested": [[1, 2], [3]],
    "user": {"name": "n", "age": 7},
    "people": [{"name": "p", "age": 40, "pet": {"kind": "cat"}}, {"name": "q", "age": 20}],
    "schema": {"type": "array", "items": {"enum": [], "Of": {}}, "update": [1, None, True]},
}
LINES = (Path(__file__).parent / "jinja_cases.txt").read_text("utf-8").splitlines()
CASES = {n: s.replace("⏎", "\n") for n, s in enumerate(LINES, 1) if s and not s.startswith("#")}
REJECTED = object()


@pytest.fixture
def render(probe, tmp_path):
    def run(source, **variables):
        (tmp_path / "chat_template.jinja").write_bytes(source.encode())
        return probe("render", tmp_path, messages=MESSAGES, variables=variables)

    return run


def assert_renders_alike(render, source, **variables):
    try:
        expected = render_jinja_template([MESSAGES], chat_template=source, **variables)[0][0]
    except Exception:
        with pytest.raises(ShoalError, match=r"line \d+: "):
            render(source, **variables)
        return REJECTED
    assert render(source, **variables) == expected, source
    return expected


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("line", CASES)
def test_a_case_renders_as_in_jinja2(render, line):
    source = CASES[line]
    rejected = assert_renders_alike(render, source.removeprefix("!"), **VARIABLES) is REJECTED
    assert rejected == source.startswith("!")


def test_white_space_around_tags_is_controlled_as_in_jinja2(render):
    rng = random.Random(0)

    def piece():
        before, after = rng.choices(["", "", "-", "+"], k=2)
        tags = [f"{{%{before} set a = 1 {after}%}}", f"{{#{before} c {after}#}}"]
        tags.append(f"{{{{{before} 1 {after.strip('+')}}}}}")
        return rng.choice([*tags, " ", "\t", "\n", "\n", "\r\n", "\u00a0", "x"])

    for _ in range(300):
        assert assert_renders_alike(render, "".join(piece() for _ in range(12))) is not REJECTED


def test_any_text_and_number_prints_as_in_python(render):
    rng = random.Random(0)
    floats = [rng.uniform(-1, 1) * 10.0 ** rng.randint(-20, 20) for _ in range(500)]
    source = (
        "{{ floats }}{{ texts }}{{ texts | tojson }}{{ texts | tojson(ensure_ascii=true) }}"
        "{% for t in texts %}{{ [t.split(), t.rsplit(' ', 2), t.splitlines(), t | trim] }}"
        "{{ [t[3:-2], t | length, t | upper] }}{% endfor %}"
    )
    result = assert_renders_alike(render, source, floats=floats, texts=fuzzed_texts(300))
    assert result is not REJECTED


def test_an_error_gives_its_line_and_cause(render):
    with pytest.raises(ShoalError, match="line 3: roles must alternate"):
        render("a\n{# b #}\n{{ raise_exception('roles must ' ~ 'alternate') }}\nc")
    with pytest.raises(ShoalError, match="line 2: 'tool' is undefined"):
        render("{% if true -%}\n{{ tool.name }}\n{% endif %}")
    with pytest.raises(ShoalError, match=r"chat_template.jinja: line 2: expected '\)'"):
        render("a\n{{ (1 }}")


GROW = (
    "{%% set ns = namespace(x=[]) %%}{%% for i in range(999) %%}{%% set ns.x = %s %%}{%% endfor %%}"
)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "macros recurse"),
        ("{% for i in range(99999) %}{% set x = 'a' * 50000 %}{% endfor %}", "steps"),
        ("{% set x = 'a' * 2**22 %}{% for i in range(99) %}{{ x }}{% endfor %}", "256 MiB"),
        ("{{ 'a' * 10**12 }}", "256 MiB"),
        ("{{ '%9999999999s' % 1 }}", "too wide"),
        ("{{ 9 ** 999 }}", "an integer passes"),
        (GROW % "[ns.x, ns.x]", "256 MiB"),
        (GROW % "[ns.x]", "nested more than 256"),
        ("{{ " + "(" * 9999 + " }}", "nested more than 200"),
        ("{{ 1" + " + 1" * 9999 + " }}", "nested more than 200"),
        ("{% if true %}" * 9999, "nested more than 200"),
    ],
    ids=range(11),
)
def test_a_runaway_template_is_stopped(render, source, message):
    with pytest.raises(ShoalError, match=message):
        render(source)


def test_deeply_nested_input_is_refused_by_field(render):
    with pytest.raises(ShoalError, match="chat_template_kwargs .* nested more than 256"):
        render("{{ deep | tojson }}", deep=json.loads("[" * 300 + "]" * 300))
