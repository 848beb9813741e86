"""Lists the flags of an SGLang wheel's server that `shoal serve` would not take as SGLang does.

The wheel's source is parsed, and none of it is run.
Exit codes: 0 no difference, 1 some, 2 bad usage.
"""

import argparse
import ast
import json
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SERVER_ARGS = "sglang/srt/server_args.py"
FIELD_GROUPS = "sglang/srt/arg_groups/fields/"

# The least and the most values that a flag takes, by the names that `shoal flags --json` uses.
COUNTS = {
    "none": (0, 0),
    "one": (1, 1),
    "at most one": (0, 1),
    "one or more": (1, sys.maxsize),
    "any": (0, sys.maxsize),
}
NARGS: dict[object, str] = {
    None: "one",
    0: "none",
    1: "one",
    "?": "at most one",
    "+": "one or more",
    "*": "any",
}
SWITCHES = {"store_true", "store_false", "store_const", "count", "BooleanOptionalAction"}

Keywords = dict[str | None, ast.expr]


@dataclass
class Flag:
    name: str  # Without dashes.
    values: str  # A key of COUNTS.
    choices: list[str] | None  # Empty if it takes any value, and None if they are computed.
    place: str


def last_name(node: ast.expr | None) -> str:
    """`c` for `a.b.c`, `c[...]`, `c(...)` and `"c"`."""
    if isinstance(node, ast.Subscript):
        return last_name(node.value)
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return "" if node is None else ast.unparse(node).strip("'").rpartition(".")[2]


def parameters(node: ast.expr) -> list[ast.expr]:
    """`a` and `b` for `T[a, b]`."""
    if not isinstance(node, ast.Subscript):
        return []
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def without_none(kind: ast.expr) -> ast.expr:
    if isinstance(kind, ast.BinOp) and last_name(kind.right) == "None":
        return kind.left
    return parameters(kind)[0] if last_name(kind) == "Optional" else kind


def keywords_of(call: ast.Call) -> Keywords:
    return {keyword.arg: keyword.value for keyword in call.keywords}


class Wheel:
    def __init__(self, path: Path) -> None:
        self.archive = zipfile.ZipFile(path)
        self.files = set(self.archive.namelist())
        self.trees: dict[str, ast.Module] = {}

    def tree(self, file: str) -> ast.Module:
        if file not in self.trees:
            self.trees[file] = ast.parse(self.archive.read(file), file)
        return self.trees[file]

    def definition(self, file: str, name: str) -> tuple[str, ast.AST] | None:
        """What a name stands for, and in which file. A module's globals are found first."""
        for node in ast.walk(self.tree(file)):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                return file, node
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if ast.unparse(target) == name:
                    return file, node.value
            if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
                source = f"{(node.module or '').replace('.', '/')}.py"
                return self.definition(source, name) if source in self.files else None
        return None

    def constants(self, file: str, node: ast.AST) -> list[str] | None:
        """The members of a collection, or None if it would have to be run."""
        parts: list[ast.expr]
        if isinstance(node, ast.Constant):
            return [] if node.value is None else [str(node.value)]
        if isinstance(node, ast.Name):
            found = self.definition(file, node.id)
            return self.constants(*found) if found else None
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            parts = node.elts
        elif isinstance(node, ast.Starred):
            parts = [node.value]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            parts = [node.left, node.right]
        elif isinstance(node, ast.Call) and last_name(node) in ["list", "tuple", "set", "sorted"]:
            parts = node.args
        elif isinstance(node, ast.Call) and not node.args:
            parts = [node.func]
        elif isinstance(node, ast.FunctionDef) and isinstance(last := node.body[-1], ast.Return):
            parts = [last.value] if last.value else []
        elif isinstance(node, ast.Subscript) and last_name(node) == "Literal":
            parts = parameters(node)
        else:
            return None
        members: list[str] = []
        for part in parts:
            if (more := self.constants(file, part)) is None:
                return None
            members += more
        return members

    def nargs(self, file: str, keywords: Keywords) -> object:
        """As given, or else as the action has it by default."""
        if "nargs" in keywords:
            return ast.literal_eval(keywords["nargs"])
        action = last_name(keywords.get("action"))
        if action in SWITCHES:
            return 0
        found = self.definition(file, action)
        for node in ast.walk(found[1]) if found else []:
            if isinstance(node, ast.arguments):
                for argument, default in zip(node.args[::-1], node.defaults[::-1], strict=False):
                    if argument.arg == "nargs":
                        return ast.literal_eval(default)
        return None

    def declared(
        self, file: str, line: int, names: list[str], keywords: Keywords
    ) -> Iterator[Flag]:
        """The flags that one call of argparse's add_argument() makes."""
        choices = self.constants(file, keywords.get("choices", ast.Constant(None)))
        values = NARGS.get(self.nargs(file, keywords), "one or more")
        for name in names:
            flag = Flag(name.removeprefix("--"), values, choices, f"{file}:{line}")
            yield flag
            if last_name(keywords.get("action")) == "BooleanOptionalAction":
                yield replace(flag, name=f"no-{flag.name}")

    def field_flags(self, file: str, field: ast.AnnAssign) -> Iterator[Flag]:
        """The flags of a field such as `name: A[int, "help"]` or `name: A[int, Arg(...)]`."""
        kind, *notes = parameters(field.annotation)
        notes = [
            note for note in notes if last_name(note) == "Arg" or not isinstance(note, ast.Call)
        ]
        keywords = keywords_of(notes[0]) if notes and isinstance(notes[0], ast.Call) else {}
        if not notes or last_name(keywords.get("no_cli")) == "True":
            return
        kind = without_none(kind)
        if isinstance(extra := keywords.get("action_kwargs"), ast.Dict):
            keywords |= dict(zip(map(last_name, extra.keys), extra.values, strict=True))
        if "action" not in keywords:
            if last_name(kind) == "bool":
                keywords["nargs"] = ast.Constant(0)
            elif last_name(kind) == "Literal":
                keywords.setdefault("choices", kind)
            elif last_name(kind).lower() == "list" and "type_parser" not in keywords:
                keywords.setdefault("nargs", ast.Constant("+"))
        usual = ast.Constant(ast.unparse(field.target).replace("_", "-"))
        spelt = [keywords.get("cli_name", usual), keywords.get("aliases", ast.Constant(None))]
        names = [name for node in spelt for name in self.constants(file, node) or []]
        yield from self.declared(file, field.lineno, names, keywords)

    def flags(self) -> Iterator[Flag]:
        groups = [file for file in self.files if file.startswith(FIELD_GROUPS)]
        for file in [SERVER_ARGS, *sorted(file for file in groups if file.endswith(".py"))]:
            for node in ast.walk(self.tree(file)):
                if isinstance(node, ast.AnnAssign):
                    if last_name(node.annotation) in ["A", "Annotated"]:
                        yield from self.field_flags(file, node)
                elif isinstance(node, ast.Call) and last_name(node) == "add_argument":
                    # A name that is computed is one that SGLang lists only to reject it.
                    names = [str(arg.value) for arg in node.args if isinstance(arg, ast.Constant)]
                    yield from self.declared(file, node.lineno, names, keywords_of(node))


def plain(value: str) -> str:
    return value.lower().replace("_", "-")


def has_choices(entry: dict[str, Any]) -> bool:
    """A flag without effect takes any value, and a refused one names any that it is given."""
    return entry["treatment"] == "honoured" and bool(entry["choices"])


def differences(flag: Flag, entry: dict[str, Any] | None) -> Iterator[str]:
    if entry is None:
        yield f"unknown flag (values: {flag.values})"
        return
    (least, most), (our_least, our_most) = COUNTS[flag.values], COUNTS[entry["values"]]
    if our_least > least or our_most < most:
        yield f"values: {flag.values} in SGLang, {entry['values']} in Shoal"
    if has_choices(entry):
        known = {plain(value) for value in entry["choices"] + entry["refused_choices"]}
        if new := [value for value in flag.choices or [] if plain(value) not in known]:
            yield f"unknown choices: {' '.join(new)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="a wheel of SGLang")
    parser.add_argument("--shoal", type=Path, default=ROOT / "build/bin/shoal", help="the program")
    args = parser.parse_args()
    try:
        theirs = {flag.name: flag for flag in Wheel(args.wheel).flags()}
    except (OSError, zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        parser.error(
            f"cannot read {args.wheel}: {error}; get one with `pip download --no-deps sglang`"
        )
    if "model-path" not in theirs:
        parser.error(
            f"{args.wheel} declares --model-path in a new way, which this script must learn"
        )
    try:
        table = subprocess.run([args.shoal, "flags", "--json"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(f"cannot run {args.shoal}: {error}; run `make build`, or give --shoal")
    ours = {name: entry for entry in json.loads(table.stdout)["flags"] for name in entry["names"]}

    count = 0
    for name, flag in sorted(theirs.items()):
        for difference in differences(flag, ours.get(name)):
            print(f"--{name}: {difference}  [{flag.place}]")
            count += 1
        if flag.choices is None and name in ours and has_choices(ours[name]):
            print(f"--{name}: its choices are computed, and not compared  [{flag.place}]")
    print(f"{len(theirs)} spellings read, differences: {count}")
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main())
