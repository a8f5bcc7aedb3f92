"""The packages, as an operator gets them."""

import os
import re
import shutil

import pytest

from harness import BUILD_DIR, LONG, programs, run, serve, shoal

ANSWER_ON_TWO_RANKS = """
shoal serve /model --ranks 2 --http 127.0.0.1:0 & server=$!
until test -e ~/.local/state/shoal/run/cluster.json; do kill -0 $server; sleep 0.1; done
shoal generate --temperature 0 --max-tokens 20 'What is the capital of France?'
kill $server && wait $server
"""


def package(kind, folder):
    programs.need_installable_build()
    zmq = os.path.realpath(libraries(programs.program("shoal"))["zmq"])
    if not shutil.which("dpkg-query") or not zmq.startswith("/usr/"):
        pytest.skip("packages are made from Debian's or Ubuntu's libraries")
    run("cpack", "--config", BUILD_DIR / "CPackConfig.cmake", "-G", kind, "-B", folder)
    return next(folder.glob("shoal-*"))


def libraries(path, env=None):
    found = re.findall(r"lib(\S+?)\.so\S* => (.+) \(", run("ldd", path, env=env).stdout)
    return {name: os.path.normpath(where) for name, where in found}


def test_the_version_names_the_commit_and_the_libraries():
    lines = shoal("--version").stdout.splitlines()
    assert re.fullmatch(r"shoal \d+\.\d+\.\d+ \(commit ([0-9a-f]+(-dirty)?|unknown)\)", lines[0])
    for name in "ZeroMQ", "protobuf-c", "MPI", "UCX":
        assert any(re.search(rf"{name} v?\d+\.\d+", line) for line in lines), name
    assert lines[-1].startswith("CUDA ")


def test_a_host_without_a_gpu_says_what_it_uses(tiny_llama):
    env = {"CUDA_VISIBLE_DEVICES": "", "HWLOC_COMPONENTS": ""}  # the other tests skip the PCI bus
    with serve(tiny_llama, "--device", "auto", env=env) as cluster:
        assert re.search(r"computing on the CPU: .*(CUDA|driver)", cluster.log())


def test_the_tarball_serves_with_its_own_libraries(tiny_llama, tmp_path, monkeypatch):
    prefix = tmp_path / "any where"
    prefix.mkdir()
    run("tar", "-xf", package("TGZ", tmp_path / "made"), "--strip-components=1", "-C", prefix)
    for loader in "bin/shoal", "bin/shoal-coordinator", "bin/shoal-worker", "lib*/libshoal.so":
        found = libraries(next(prefix.glob(loader)))
        own = {name for name, where in found.items() if where.startswith(str(prefix))}
        assert own >= {"zmq", "protobuf-c", "sodium", "norm"}
        assert not own & {"mpi", "ucp", "hwloc", "nccl", "cublasLt", "c"}
    assert next(prefix.glob("lib*/shoal/copyright/libzmq*")).stat().st_size > 0
    monkeypatch.setattr(programs, "BUILD_DIR", prefix)
    with serve(tiny_llama, "--ranks", 2) as cluster:
        reply = cluster.post("/v1/completions", prompt=[1, 2], max_tokens=3, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("where", ["installed", "built"])
def test_the_sites_library_path_comes_first(tmp_path, where):
    """cuBLASLt and CUPTI, which a rank loads later, are looked for in the same order. `tests/pack`
    copies what was built."""
    worker = programs.program("shoal-worker")
    if where == "installed":
        programs.need_installable_build()
        run("cmake", "--install", BUILD_DIR, "--prefix", tmp_path, "--component", "server")
        worker = tmp_path / "bin/shoal-worker"
    usual = libraries(worker)
    site = tmp_path / "site"
    site.mkdir()
    links = {name: site / os.path.basename(usual[name]) for name in usual.keys() & {"mpi", "nccl"}}
    for name, link in links.items():
        link.symlink_to(usual[name])
    found = libraries(worker, {"LD_LIBRARY_PATH": str(site)})
    assert {name for name, path in found.items() if path.startswith(str(site))} == {"mpi", *links}


def inside(root, script, user="root"):
    """In a mount namespace of its own, so that nothing stays mounted."""
    mounts = (
        'mount -t proc proc "$0/proc"; mount --rbind /sys "$0/sys"; mount --rbind /dev "$0/dev"'
    )
    words = ["chroot", root, "runuser", "-u", user, "--", "sh", "-ec", f"cd; {script}"]
    env = {"DEBIAN_FRONTEND": "noninteractive", "TMPDIR": "/tmp"}
    namespace = ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', root]
    return run(*namespace, *words, env=env, timeout=1800).stdout


@LONG
def test_both_packages_serve_in_a_minimal_debian(smollm2, tmp_path):
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        pytest.skip("needs root and debootstrap")
    tarball, deb = package("TGZ", tmp_path / "tgz"), package("DEB", tmp_path / "deb")
    if "-cpu-" not in deb.name:
        pytest.skip("needs a build without CUDA, whose libraries that system lacks")
    root = tmp_path / "root"
    run("debootstrap", "--variant=minbase", "bookworm", root, timeout=1800)
    shutil.copytree(smollm2, root / "model")
    for each in tarball, deb:
        shutil.copy(each, root / "opt")
    install = "apt-get install --yes --no-install-recommends"

    inside(root, f"{install} openmpi-bin; useradd --create-home user")
    assert not list(root.glob("usr/lib/*/libzmq*"))
    unpack = f"tar -xf /opt/{tarball.name}; PATH=$(echo ~/shoal-*)/bin:$PATH"
    assert "Paris" in inside(root, unpack + ANSWER_ON_TWO_RANKS, "user")

    inside(root, f"rm -r ~user/shoal-*; {install} /opt/{deb.name}")
    assert "Paris" in inside(root, ANSWER_ON_TWO_RANKS, "user")
