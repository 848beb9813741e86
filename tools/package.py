"""Gathers a built Shoal, its libraries and their licences into a folder that runs anywhere."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER_ONLY = ("libboost-headers", "nlohmann_json")
# InfiniBand's libraries have to match the machine's drivers, so the machine's own are used.
LEFT_TO_THE_MACHINE = ("rdma-core",)
# UCC and UCX look for modules by these names, in a folder beside the library.
MODULES = {"libucc.so.1": "ucc/*.so", "libucs.so.0": "ucx/*.so.0"}
# UCX reads GPU memory through uct_cuda, which needs only the driver and is passed over without one.
UNUSED_MODULES = re.compile("(?<!uct_)cuda|nccl|gda|perftest")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass(frozen=True)
class Component:
    name: str
    version: str
    licence: str
    texts: tuple[Path, ...]  # Files, or folders of them.


class Toolchain:
    """A conda environment, and which package each of its libraries came from."""

    def __init__(self, prefix: Path) -> None:
        self.lib = prefix / "lib"
        self.components: dict[str, Component] = {}
        self.owners: dict[Path, Component] = {}
        for file in (prefix / "conda-meta").glob("*.json"):
            record = json.loads(file.read_text())
            paths = [prefix / path for path in record["files"]]
            texts = [path for path in paths if path.is_relative_to(prefix / "share/licenses")]
            texts += Path(record["extracted_package_dir"]).glob("info/licenses/*")
            component = Component(
                record["name"], record["version"], record.get("license", ""), tuple(texts)
            )
            self.components[component.name] = component
            self.owners |= dict.fromkeys(paths, component)

    def libraries_for(self, programs: list[Path]) -> set[Path]:
        """All that the programs load from here, directly or not."""
        found: set[Path] = set()
        pending = list(programs)
        while pending:
            user = pending.pop()
            paths = [self.lib / n for n in output_of("patchelf", "--print-needed", user).split()]
            if pattern := MODULES.get(user.name):
                paths += [p for p in self.lib.glob(pattern) if not UNUSED_MODULES.search(p.name)]
            for path in set(paths) & self.owners.keys() - found:
                if self.owners[path].name not in LEFT_TO_THE_MACHINE:
                    found.add(path)
                    pending.append(path)
        return found


def copy_binary(source: Path, target: Path, lib: Path) -> None:
    """The copy finds its libraries in `lib` or beside it, wherever the two are moved together."""
    target.parent.mkdir(parents=True, exist_ok=True)
    output_of("x86_64-conda-linux-gnu-strip", "--strip-debug", "-o", target, source)
    relative = lib.relative_to(target.parent, walk_up=True)
    output_of("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{relative}:$ORIGIN", target)
    target.chmod(0o755)


def xgrammar_components(source: Path, version: str) -> set[Component]:
    """XGrammar, and the two libraries that its source package brings."""
    inside = f"as in xgrammar {version}"
    return {
        Component("xgrammar", version, "Apache-2.0", (source / "LICENSE", source / "NOTICE")),
        Component("dlpack", inside, "Apache-2.0", (source / "3rdparty/dlpack/LICENSE",)),
        Component("picojson", inside, "BSD-2-Clause", (source / "3rdparty/picojson/picojson.h",)),
    }


def write_licences(components: set[Component], folder: Path) -> None:
    index = []
    for component in sorted(components, key=lambda component: component.name):
        if not component.texts:
            sys.exit(
                f"error: the licence text of {component.name} has left conda's package cache\n"
                "       delete the toolchain's folder, and run make again"
            )
        (folder / component.name).mkdir(parents=True)
        for text in component.texts:
            copy = shutil.copytree if text.is_dir() else shutil.copyfile
            copy(text, folder / component.name / text.name)
        index.append(f"{component.name} {component.version}: {component.licence}\n")
    (folder / "INDEX").write_text("".join(index))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("folder", type=Path, help="must not exist yet")
    args = parser.parse_args()
    cache = (args.build / "CMakeCache.txt").read_text()
    settings = dict(re.findall(r"^(\w+):\w+=(.*)$", cache, re.MULTILINE))
    toolchain = Toolchain(Path(settings["CMAKE_PREFIX_PATH"]))

    own = ["bin/shoal"]
    if settings["SHOAL_CUDA"] == "1":
        own += [f"lib/{module.name}" for module in args.build.glob("lib/libshoal_*.so")]
    libraries = toolchain.libraries_for([args.build / name for name in own])
    args.folder.mkdir(parents=True)
    lib = args.folder / "lib"
    for name in own:
        copy_binary(args.build / name, args.folder / name, lib)
    for library in libraries:
        copy_binary(library, lib / library.relative_to(toolchain.lib), lib)

    components = {toolchain.owners[library] for library in libraries}
    components |= {toolchain.components[name] for name in HEADER_ONLY}
    components |= xgrammar_components(
        Path(settings["XGRAMMAR_USED_SOURCE"]), settings["XGRAMMAR_USED_VERSION"]
    )
    write_licences(components, args.folder / "licenses")
    for name in ("LICENSE", "NOTICE", "README.md"):
        shutil.copy(ROOT / name, args.folder)
    for name in ("deploy", "docs"):
        shutil.copytree(ROOT / name, args.folder / name)


if __name__ == "__main__":
    main()
