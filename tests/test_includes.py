"""Includes point one way, because each folder is compiled with only what it may use in sight."""

import json
import re
import shlex
from pathlib import Path

import pytest

from harness import BUILD_DIR, ROOT

MAY_USE = {
    "common": set(),
    "proto": {"common"},
    "kernels": {"common"},
    "client": {"common", "proto"},
    "coordinator": {"common", "proto"},
    "worker": {"common", "proto", "kernels"},
}
# Along a request's way: no folder sees one that is named before it.
LAYERS = {
    "coordinator": ["http", "rpc", "access", "routing", "request", "constraint", "text"],
    "worker": ["link", "engine", "models", "experts", "weights"],
}


@pytest.fixture(scope="module")
def in_sight():
    """For each folder with C sources, those of the project that are behind its include paths."""
    found = {}
    for entry in json.loads((BUILD_DIR / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.suffix != ".c" or source.parent in found or source.is_relative_to(BUILD_DIR):
            continue
        roots = [Path(word[2:]) for word in shlex.split(entry["command"]) if word.startswith("-I")]
        exports = [root for root in roots if root.is_relative_to(BUILD_DIR / "include")]
        links = [link for root in exports for link in (*root.glob("*"), *root.glob("*/*"))]
        seen = {path.resolve() for path in (*roots, *filter(Path.is_symlink, links))}
        found[source.parent] = {
            path.relative_to(ROOT).as_posix()
            for path in seen
            if path.is_relative_to(ROOT) and not path.is_relative_to(BUILD_DIR)
        }
    return {folder.relative_to(ROOT).as_posix(): seen for folder, seen in found.items()}


@pytest.mark.parametrize("top", MAY_USE)
def test_a_folder_sees_only_what_it_may_use(in_sight, top):
    folders = [seen for folder, seen in in_sight.items() if folder.split("/")[0] == top]
    assert {path.split("/")[0] for seen in folders for path in seen} == {top, *MAY_USE[top]}


@pytest.mark.parametrize("top", LAYERS)
def test_no_layer_sees_one_above_it(in_sight, top):
    layers = [f"{top}/{name}" for name in LAYERS[top]]
    for index, layer in enumerate(layers):
        assert layer in in_sight[layer]
        assert not in_sight[layer] & {top, *layers[:index]}, layer


def test_no_include_climbs_out_of_its_folder():
    """The compiler would let it."""
    sources = [path for top in MAY_USE for path in (ROOT / top).rglob("*.[ch]*") if path.is_file()]
    climbing = re.compile(rb'^\s*#\s*include\s*["<](/|[^">]*\.\./)', re.MULTILINE)
    assert len(sources) > len(MAY_USE)
    assert [path for path in sources if climbing.search(path.read_bytes())] == []
