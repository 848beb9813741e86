"""Includes follow the dependency table in docs/architecture.md."""

import re

from shoal_process import ROOT

SOURCES = sorted(
    path for path in (ROOT / "src").rglob("*") if path.suffix in {".h", ".cpp", ".cu", ".cuh"}
)


def direct_dependencies():
    table = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| `([a-z/]+)` \|.*\|(.*)\|$", table, re.MULTILINE)
    return {folder: re.findall(r"`([a-z/]+)`", needs) for folder, needs in rows}


def reachable(folder, table):
    return {folder}.union(*(reachable(need, table) for need in table[folder]))


def folder_of(path):
    parts = path.split("/")
    return "/".join(parts[:2]) if parts[0] == "backend" else parts[0]


def test_each_folder_includes_only_what_it_may_depend_on():
    table = direct_dependencies()
    wrong = []
    for source in SOURCES:
        name = str(source.relative_to(ROOT / "src"))
        allowed = reachable(folder_of(name), table)
        for header in re.findall(r'#include "(.*)"', source.read_text()):
            if (ROOT / "src" / header).exists() and folder_of(header) not in allowed:
                wrong.append(f"{name} includes {header}")
    assert len(SOURCES) > 100
    assert wrong == []


def test_outside_things_stay_in_their_folders():
    homes = {
        r"#include <(cuda|cub/|cublas)": {"backend/cuda"},
        r"#include <curl/": {"hub"},
        r"#include <boost/(asio|beast)": {"cluster", "http"},
        r"#include <ucc/": {"backend/ucc"},
        r"#include <ucp/": {"transfer"},
        r"#include <nlohmann/": {
            "balance",
            "checkpoint",
            "cli",
            "client",
            "grammar",
            "http",
            "hub",
            "reply",
            "text",
        },
        r"getenv\(": {"cli"},
    }
    for pattern, allowed in homes.items():
        users = [path for path in SOURCES if re.search(pattern, path.read_text())]
        assert {folder_of(str(path.relative_to(ROOT / "src"))) for path in users} == allowed, (
            pattern
        )
