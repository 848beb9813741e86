"""The packaged program, moved elsewhere and run with an empty environment."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from shoal_process import BUILD, ROOT, SANITIZED, tiny_server

# glibc's, and those that the package leaves to the machine's InfiniBand drivers.
DRIVERS = "ibverbs|mlx5|efa|rdmacm|cuda|nvidia-ml"
THE_MACHINES = rf"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|{DRIVERS}))\.so"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    if SANITIZED:
        pytest.skip("a build with sanitizers is not packaged")
    folder = tmp_path_factory.mktemp("package")
    subprocess.run([sys.executable, ROOT / "tools/package.py", BUILD, folder / "a"], check=True)
    return (folder / "a").rename(folder / "moved elsewhere")


def test_it_serves_through_a_link_on_its_own_libraries(package, tmp_path):
    link = tmp_path / "shoal"
    link.symlink_to(package / "bin/shoal")
    with tiny_server(tmp_path, program=link, env={}, cwd="/") as server:
        assert len(server.generate([1, 2], {"max_new_tokens": 3})["output_ids"]) == 3
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    loaded = {Path(path) for path in re.findall(r" (/.*\.so[.\d]*)$", maps, re.MULTILINE)}
    assert package / "lib/libstdc++.so.6" in loaded
    outside = [path for path in loaded if not path.is_relative_to(package)]
    assert [path for path in outside if not re.match(THE_MACHINES, path.name)] == []


def test_its_ranks_find_their_transports(package, tmp_path):
    with tiny_server(tmp_path, "--tp", 2, program=package / "bin/shoal", env={}) as server:
        assert len(server.generate([1, 2], {"max_new_tokens": 3})["output_ids"]) == 3


def test_modules_that_load_later_find_their_libraries_too(package):
    for library in (package / "lib").rglob("*.so*"):
        patchelf = ["patchelf", "--print-rpath", "--print-needed", library]
        rpath, *needed = subprocess.check_output(patchelf, text=True).splitlines()
        folders = [Path(p.replace("$ORIGIN", str(library.parent))) for p in rpath.split(":")]
        assert all(folder.resolve().is_relative_to(package) for folder in folders)
        present = {path.name for folder in folders for path in folder.iterdir()}
        assert [n for n in set(needed) - present if not re.match(THE_MACHINES, n)] == [], library


def test_everything_bundled_has_its_licence(package):
    listed = [line.split()[0] for line in (package / "licenses/INDEX").read_text().splitlines()]
    assert {"libboost-headers", "libcurl", "libstdcxx", "openssl"} <= set(listed)
    assert {"xgrammar", "dlpack", "picojson"} <= set(listed)
    assert "XGrammar Contributors" in (package / "licenses/xgrammar/NOTICE").read_text()
    assert all(any((package / "licenses" / name).iterdir()) for name in listed)
    assert "Apache License" in (package / "LICENSE").read_text()
