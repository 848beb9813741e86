"""tools/compare_flags.py, on small wheels that declare flags in each of SGLang's ways."""

import subprocess
import sys
import zipfile

import pytest
from shoal_process import PROGRAM, ROOT

KNOWN = {
    "server_args.py": """
raise SystemExit("this was imported")
from sglang.srt.arg_groups.actions import Retired

def policies():
    from sglang.srt.arg_groups.choices import POLICIES
    return list(POLICIES)

def add_cli_args(parser):
    parser.add_argument("--model-path", "--model", type=str)
    parser.add_argument("--enable-metrics", action="store_true")
    parser.add_argument("--enable-ep-moe", action=Retired)
    parser.add_argument("--schedule-policy", choices=["fcfs"] + policies())
    parser.add_argument("--device", choices=[d.name for d in devices])
""",
    "arg_groups/actions.py": """
class Retired:
    def __init__(self, names, dest, nargs=0, const=True): ...
""",
    "arg_groups/choices.py": 'POLICIES = ("lpm", "uniboost")\n',
    "arg_groups/fields/all.py": """
class Fields:
    tp_size: A[int, Arg(aliases=["--tensor-parallel-size"])] = 1
    enable_tf32_matmul: A[Optional[bool], Arg(action=argparse.BooleanOptionalAction)] = None
    cuda_graph_bs: A[list[int] | None, "help", NS("exec")] = None
    cache: A[Literal["auto", "nvfp4"], Arg(cli_name="--kv-cache-dtype")] = "auto"
    attention_backend: A[str, Arg(choices=["any name at all"])] = None
    hidden: A[int, Arg(no_cli=True)] = 0
    unmarked: A[int, NS("exec")] = 0
""",
}
NEWER = KNOWN | {
    "arg_groups/choices.py": 'POLICIES = ("lpm", "oracle")\n',
    "arg_groups/fields/more.py": """
class More:
    warp_factor: A[int, Arg(aliases=["--warp"])] = 1
    enable_eplb: A[str, "help"] = "on"
    page_size: A[List[int], "help"] = None
    sleep_on_idle: A[bool, Arg(action=argparse.BooleanOptionalAction)] = False
    deepep_mode: A[Literal["auto", "fastest"], "help"] = "auto"
""",
}


def compare(folder, files):
    wheel = folder / "sglang.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(f"sglang/srt/{name}", text)
    command = [sys.executable, ROOT / "tools/compare_flags.py", wheel, "--shoal", PROGRAM]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_known_flags_are_no_difference(tmp_path):
    result = compare(tmp_path, KNOWN)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.splitlines() == [
        "--device: its choices are computed, and not compared  [sglang/srt/server_args.py:14]",
        "13 spellings read, differences: 0",
    ]


def test_each_kind_of_difference_is_listed(tmp_path):
    result = compare(tmp_path, NEWER)
    assert result.returncode == 1
    assert [line.split("  [")[0] for line in result.stdout.splitlines()] == [
        "--deepep-mode: unknown choices: fastest",
        "--device: its choices are computed, and not compared",
        "--enable-eplb: values: one in SGLang, none in Shoal",
        "--no-sleep-on-idle: unknown flag (values: none)",
        "--page-size: values: one or more in SGLang, one in Shoal",
        "--schedule-policy: unknown choices: oracle",
        "--warp: unknown flag (values: one)",
        "--warp-factor: unknown flag (values: one)",
        "20 spellings read, differences: 7",
    ]


@pytest.mark.parametrize(
    ("files", "words"), [({}, "cannot read"), ({"server_args.py": "FLAGS = []"}, "in a new way")]
)
def test_a_wheel_that_it_cannot_read_does_not_pass(tmp_path, files, words):
    result = compare(tmp_path, files)
    assert result.returncode == 2
    assert words in result.stderr
