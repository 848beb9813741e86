"""Tool calls as each family's chat template writes them."""

import json

DSML_CALL = (
    '<｜DSML｜invoke name="{name}">\n{arguments}</｜DSML｜invoke>\n',
    '<｜DSML｜parameter name="{key}" string="{is_string}">{value}</｜DSML｜parameter>\n',
    "",
)
# The block, a call, an argument, and what stands between calls.
TAGGED = {
    "deepseekv32": ("<｜DSML｜function_calls>\n{}</｜DSML｜function_calls>", *DSML_CALL),
    "deepseekv4": ("<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", *DSML_CALL),
    "deepseekv41": (
        "<｜DSML｜ calls>\n{}</｜DSML｜ calls>",
        *(part.replace("DSML｜", "DSML｜ ") for part in DSML_CALL),
    ),
    "glm45": (
        "{}",
        "<tool_call>{name}\n{arguments}</tool_call>",
        "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
        "\n",
    ),
    "glm47": (
        "{}",
        "<tool_call>{name}{arguments}</tool_call>",
        "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
        "",
    ),
    "minimax-m2": (
        "<minimax:tool_call>\n{}</minimax:tool_call>",
        '<invoke name="{name}">\n{arguments}</invoke>\n',
        '<parameter name="{key}">{value}</parameter>\n',
        "",
    ),
    "qwen3_coder": (
        "{}",
        "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
        "<parameter={key}>\n{value}\n</parameter>\n",
        "\n",
    ),
}
UNTYPED = ["glm45", "glm47", "minimax-m2", "qwen3_coder"]


def tagged_arguments(form, arguments):
    return "".join(
        form.format(key=key, is_string="true", value=value)
        if isinstance(value, str)
        else form.format(key=key, is_string="false", value=json.dumps(value, ensure_ascii=False))
        for key, value in json.loads(arguments).items()
    )


def xtml(name, inside, /, **attributes):
    """One of Kimi-K3's elements."""
    listed = "".join(f' {key}="{value}"' for key, value in attributes.items())
    return f"<|open|>{name}{listed}<|sep|>{inside}<|close|>{name}<|sep|>"


def xtml_arguments(arguments):
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return "".join(
        xtml(
            "argument",
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
            key=key,
            type=names.get(type(value), "number"),
        )
        for key, value in json.loads(arguments).items()
    )


def block(parser, *calls):
    """Each call is a name, and its arguments as JSON text."""
    if parser in TAGGED:
        whole, call, argument, separator = TAGGED[parser]
        parts = [
            call.format(name=name, arguments=tagged_arguments(argument, text))
            for name, text in calls
        ]
        return whole.format(separator.join(parts))
    if parser in ["qwen25", "hermes"]:
        envelopes = [f'{{"name": "{name}", "arguments": {text}}}' for name, text in calls]
        return "\n".join(f"<tool_call>\n{envelope}\n</tool_call>" for envelope in envelopes)
    if parser == "kimi_k3":
        parts = [
            xtml("call", xtml_arguments(text), tool=name, index=i + 1)
            for i, (name, text) in enumerate(calls)
        ]
        return xtml("tools", "".join(parts))
    if parser == "kimi_k2":
        inside = "".join(
            f"<|tool_call_begin|>functions.{name}:{i}<|tool_call_argument_begin|>{text}"
            "<|tool_call_end|>"
            for i, (name, text) in enumerate(calls)
        )
        return f"<|tool_calls_section_begin|>{inside}<|tool_calls_section_end|>"
    form, separator = {
        "deepseekv3": ("function<｜tool▁sep｜>{}\n```json\n{}\n```", "\n"),
        "deepseekv31": ("{}<｜tool▁sep｜>{}", ""),
    }[parser]
    parts = [f"<｜tool▁call▁begin｜>{form.format(*call)}<｜tool▁call▁end｜>" for call in calls]
    return f"<｜tool▁calls▁begin｜>{separator.join(parts)}<｜tool▁calls▁end｜>"
