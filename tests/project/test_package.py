"""The packaged program, moved elsewhere and run with an empty environment."""

import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mock_worker import MockWorker
from shoal_process import BUILD, ROOT, SANITIZED, tiny_server

# glibc's, and the NVIDIA driver's.
THE_MACHINES = r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|cuda|nvidia-ml))\.so"
TOOLCHAIN = Path(
    re.search(r"CMAKE_PREFIX_PATH:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    if SANITIZED:
        pytest.skip("a build with sanitizers is not packaged")
    folder = tmp_path_factory.mktemp("package")
    subprocess.run([sys.executable, ROOT / "tools/package.py", BUILD, folder / "a"], check=True)
    yield (folder / "a").rename(folder / "moved elsewhere")
    shutil.rmtree(folder)


def libraries_in(maps):
    return {Path(path) for path in re.findall(r" (/.*\.so[.\d]*)$", maps, re.MULTILINE)}


def test_it_serves_through_a_link_on_its_own_libraries(package, tmp_path):
    link = tmp_path / "shoal"
    link.symlink_to(package / "bin/shoal")
    with tiny_server(tmp_path, program=link, env={}, cwd="/") as server:
        assert len(server.generate([1, 2], {"max_new_tokens": 3})["output_ids"]) == 3
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    loaded = libraries_in(maps)
    assert package / "lib/libstdc++.so.6" in loaded
    outside = [path for path in loaded if not path.is_relative_to(package)]
    assert [path for path in outside if not re.match(THE_MACHINES, path.name)] == []


def test_its_ranks_find_their_transports(package, tmp_path):
    with tiny_server(tmp_path, "--tp", 2, program=package / "bin/shoal", env={}) as server:
        assert len(server.generate([1, 2], {"max_new_tokens": 3})["output_ids"]) == 3


def test_chat_finds_its_terminal_without_the_toolchain(package, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("mount namespaces need root")
    hide = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"']
    ours, theirs = pty.openpty()
    with MockWorker() as mock:
        command = [*hide, tmp_path, TOOLCHAIN / "share/terminfo", package / "bin/shoal", "chat"]
        os.write(ours, b"/exit\n")
        subprocess.run([*command, mock.url], stdin=theirs, stderr=theirs, check=True, timeout=30)
    shown = os.read(ours, 9999)
    os.close(ours)
    os.close(theirs)
    assert (b"mock." in shown, b"termcap" in shown) == (True, False)


def test_modules_that_load_later_find_their_libraries_too(package):
    for library in (package / "lib").rglob("*.so*"):
        dynamic = subprocess.check_output(
            ["x86_64-conda-linux-gnu-readelf", "-d", library]
        ).decode()
        [rpath] = re.findall(r"\(RPATH\).*\[(.*)\]", dynamic)
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
        folders = [Path(p.replace("$ORIGIN", str(library.parent))) for p in rpath.split(":")]
        assert all(folder.resolve().is_relative_to(package) for folder in folders)
        present = {path.name for folder in folders for path in folder.iterdir()}
        assert [n for n in set(needed) - present if not re.match(THE_MACHINES, n)] == [], library


@pytest.fixture
def old_rdma_core(tmp_path):
    """The environment of a machine whose libibverbs and libmlx5 lack what UCX needs."""
    for name in ["libibverbs.so", "libmlx5.so"]:
        compiler = ["x86_64-conda-linux-gnu-gcc", "-shared", "-xc", "/dev/null"]
        subprocess.run(
            [*compiler, f"-Wl,-soname,{name}.1", "-o", tmp_path / f"{name}.1"], check=True
        )
        (tmp_path / name).symlink_to(f"{name}.1")
    return {"LD_LIBRARY_PATH": str(tmp_path), "HOME": str(tmp_path)}


@pytest.mark.parametrize("form", ["package", "build"])
def test_ucx_loads_its_infiniband_modules_whatever_the_machine_has(
    package, tmp_path, old_rdma_core, form
):
    root, home = (package, package) if form == "package" else (BUILD, TOOLCHAIN)
    flags = ["--disaggregation-mode", "decode"]
    with tiny_server(tmp_path, *flags, program=root / "bin/shoal", env=old_rdma_core) as server:
        loaded = libraries_in(Path(f"/proc/{server.process.pid}/maps").read_text())
    for name in ["libuct_ib.so", "libuct_ib_mlx5.so", "libibverbs.so", "libmlx5.so"]:
        [path] = [path for path in loaded if path.name.startswith(name)]
        assert path.is_relative_to(home)


@pytest.mark.parametrize("form", ["package", "build"])
def test_nccl_and_then_ucx_share_one_rdma_core_that_knows_each_card(
    package, tmp_path, old_rdma_core, form
):
    hide = TOOLCHAIN / "etc/libibverbs.d" if form == "package" else tmp_path / "nothing"
    lib = package / "lib" if form == "package" else TOOLCHAIN / "lib"
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("mount namespaces need root")
    cards = {"mlx5_0": "15B3d00001021", "efa_0": "1D0Fd0000EFA1", "bnxt_re0": "14E4d00001750"}
    sysfs = tmp_path / "sys"
    for number, (card, pci_id) in enumerate(cards.items()):
        verbs = f"class/infiniband_verbs/uverbs{number}"
        files = {
            "class/infiniband_verbs/abi_version": "6",
            f"{verbs}/ibdev": card,
            f"{verbs}/dev": f"231:{192 + number}",
            f"{verbs}/abi_version": "1",
            f"class/infiniband/{card}/node_type": "1: CA",
            f"class/infiniband/{card}/device/modalias": f"pci:v0000{pci_id}sv0sd0bc02sc07i00",
        }
        for name, text in files.items():
            (sysfs / name).parent.mkdir(parents=True, exist_ok=True)
            (sysfs / name).write_text(text + "\n")
    (tmp_path / "nothing").mkdir()
    script = (
        'mount --bind "$0" "$1" && shift && mount -t tmpfs none /dev && mkdir /dev/infiniband && '
        'touch /dev/infiniband/uverbs0 /dev/infiniband/uverbs1 /dev/infiniband/uverbs2 && exec "$@"'
    )
    probe = tmp_path / "probe"
    compiler = ["x86_64-conda-linux-gnu-g++", ROOT / "tests/project/verbs_probe.cpp", "-o", probe]
    link = ["-ldl", f"-Wl,--disable-new-dtags,-rpath,{lib}", f"-I{TOOLCHAIN}/include"]
    subprocess.run([*compiler, *link], check=True)
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path / "nothing", hide, probe]
    env = old_rdma_core | {"SYSFS_PATH": str(sysfs), "PATH": os.environ["PATH"]}
    result = subprocess.run(
        [*command, lib / "ucx/libuct_ib_mlx5.so.0"], env=env, capture_output=True, text=True
    )
    assert (result.returncode, sorted(result.stdout.split())) == (0, sorted(cards)), result.stderr


def test_the_cuda_module_comes_with_nccl_and_their_licences(package):
    if not (package / "lib/libshoal_cuda.so").exists():
        pytest.skip("this build has no CUDA module")
    script = (
        "import ctypes, sys; version = ctypes.c_int(); "
        "ctypes.CDLL(sys.argv[1]).ncclGetVersion(ctypes.byref(version)); print(version.value)"
    )
    found = subprocess.check_output([sys.executable, "-c", script, package / "lib/libnccl.so.2"])
    pinned = re.search(r"nccl=(\d+)\.(\d+)\.(\d+)", (ROOT / "environment.yml").read_text())
    assert int(found) == int("{}{:0>2}{:0>2}".format(*pinned.groups()))
    for name in ["nccl", "cuda-cudart-static", "cuda-nvtx-dev"]:
        assert "NVIDIA" in next((package / "licenses" / name).iterdir()).read_text()
    assert "Apache License" in (package / "licenses/sgl-deep-gemm/LICENSE").read_text()


def test_everything_bundled_has_its_licence(package):
    listed = [line.split()[0] for line in (package / "licenses/INDEX").read_text().splitlines()]
    assert {"libboost-headers", "libcurl", "libstdcxx", "openssl", "rdma-core"} <= set(listed)
    assert {"xgrammar", "dlpack", "picojson"} <= set(listed)
    assert "XGrammar Contributors" in (package / "licenses/xgrammar/NOTICE").read_text()
    assert all(any((package / "licenses" / name).iterdir()) for name in listed)
    assert "Apache License" in (package / "LICENSE").read_text()
