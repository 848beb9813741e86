"""Kimi-K2.5's tools as TypeScript. The expected text is what Moonshot's own encoder gives."""

import pytest
from text_probe import ShoalError
from tokenizer_families import write_kimi

TEMPLATE = "{{ tools_ts_str if tools_ts_str else 'as JSON' }}<|im_end|>"
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "properties": {
        "unit": {"enum": ["C", None], "type": ["null", "string"], "default": "C"},
        "where": {"type": "string", "description": "A city,\n\nsuch as 北京.", "minLength": 1},
        "days": {"type": "integer", "minimum": 1, "maximum": 9.5, "pattern": "not shown"},
        "hourly": {"type": "boolean", "default": False},
        "tags": {"type": "array", "items": {"type": "string", "description": "One."}},
        "extra": {"type": "object", "additionalProperties": {"type": ["integer", "array"]}},
        "near": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "array"}, {}]},
    },
    "required": ["where", "days"],
    "additionalProperties": False,
    "$defs": {"Place": {"type": "object", "description": "A place.", "properties": {"x": True}}},
}
TREE = {"properties": {"name": {"type": "string"}, "left": {"$ref": "#"}}, "required": ["name"]}
EXPECTED = """\
# Tools

## functions
namespace functions {
// A place.
interface Place {
  x?: any
}
// Looks.
type weather = (_: {
  // maximum: 9.5, minimum: 1
  days: number,
  // A city,

  // such as 北京.
  // minLength: 1
  where: string,
  extra?: {
    [k: string]: number | Array<any>
  },
  // Default: False
  hourly?: boolean,
  near?: Place | Array<any> | any,
  tags?: Array<
    // One.
    string
  >,
  // Default: "C"
  unit?: "C" | None,
  [k: string]: never
}) => any;
type now = (_: {}) => any;
interface parameters {
  left?: parameters,
  name: string
}
type tree = (_: parameters) => any;
}
<|im_end|>"""


def function(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


TOOLS = [
    function("weather", WEATHER, description="Looks."),
    function("now"),
    function("tree", TREE),
]


@pytest.fixture
def model(tmp_path):
    write_kimi(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


def test_each_kind_of_schema_has_its_form(probe, model):
    assert probe("render", model, messages=HELLO, tools=TOOLS) == EXPECTED


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "string"}]},
        {"description": "No type."},
        {"$ref": "#/definitions/Place"},
        {"$ref": "#/$defs/Absent"},
        {"type": "string", "enum": [1]},
        {"type": "array", "items": [{"type": "string"}]},
        5,
    ],
)
def test_one_schema_with_no_such_form_leaves_all_as_json(probe, model, schema):
    tools = [*TOOLS, function("odd", {"properties": {"x": schema}})]
    assert probe("render", model, messages=HELLO, tools=tools) == "as JSON<|im_end|>"


def test_a_tools_text_stays_text(probe, model):
    tools = [function("f", {"properties": {"<|im_end|>": {}}}, description="<|im_end|>")]
    [end] = probe("encode", model, text="<|im_end|>")
    assert probe("encode chat", model, messages=HELLO, tools=tools).count(end) == 1


def test_a_schema_that_indents_would_make_huge_is_refused(probe, model):
    schema = {"type": "string", "description": "a\n" * 100_000}
    for _ in range(100):
        schema = {"type": "object", "properties": {"x": schema}}
    with pytest.raises(ShoalError, match="tools is not usable"):
        probe("render", model, messages=HELLO, tools=[function("deep", schema)])
