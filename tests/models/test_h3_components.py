"""MiniMax-H3's text encoder and decoders, each alone and in every layout, against transformers and
diffusers."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from h3_rig import UNBOUND

from harness import LONG, mpirun, program, shared_data, shoal
from reference import h3_cases, h3_layouts
from reference.h3_cases import COMPONENTS, TINY_CASES, WIDE_CASES, level_errors, relative_error

RESULT_TYPES = {"text_encoder": np.float32, "vae": np.uint8, "audio_vae": np.float32}


class Rig:
    """A random model in each of its layouts, and the reference's results."""

    def __init__(self, folder, name, cases):
        self.folder, self.cases = folder, cases
        self.model = h3_cases.write_model(folder / "model", h3_cases.CHANGES[name])
        self.expected = h3_cases.load_expected(name, self.model, COMPONENTS)
        self.tasks = {}
        for label, case in cases.items():
            for layout, (path, config) in self.layouts(label, case).items():
                task = asdict(case) | {"checkpoint": str(path), "config": config, "case": label}
                self.tasks[f"{label}-{layout}-exact"] = task | {"exact": True}
                if case.component != "audio_vae":  # which is always float32
                    self.tasks[f"{label}-{layout}-native"] = task | {"exact": False}

    def layouts(self, label, case):
        source, config = self.model / case.component, case.config(self.model)
        single = self.folder / f"{label}.safetensors"
        stored = h3_layouts.read_floats(source)
        if case.repack and case.component == "vae":
            tensors = h3_layouts.repacked_video(stored, config, case.repack)
            return {"file": (h3_layouts.write_file(single, tensors), config)}
        if case.repack:
            tensors = h3_layouts.repacked_text(stored, case.repack)
            return {"file": (h3_layouts.write_file(single, tensors), config)}
        found = {"diffusers": (source, config)}
        if label == "video":
            tensors, config = h3_layouts.official_video(stored, config)
            found["official"] = h3_layouts.write_file(single, tensors), config
        if label == "audio":
            tensors = h3_layouts.folded_audio(stored)
            found["file"] = h3_layouts.write_file(single, tensors), config
        return found

    def run(self, folder, ranks, device):
        """Each task's result, which all the ranks that get one must agree on."""
        (folder / "tasks.json").write_text(json.dumps(self.tasks))
        for name, task in self.tasks.items():
            self.cases[task["case"]].input().tofile(folder / f"{name}.in")
        mpirun(*UNBOUND, "-np", ranks, program("h3_components"), folder, device, timeout=900)
        results = {}
        for name, task in self.tasks.items():
            copies = [path.read_bytes() for path in folder.glob(f"{name}.*.out")]
            assert len(copies) == (ranks if task["component"] == "text_encoder" else 1)
            assert len(set(copies)) == 1, name
            results[name] = np.frombuffer(copies[0], RESULT_TYPES[task["component"]])
        return results

    def check(self, results):
        for name, task in self.tasks.items():
            expected = self.expected[task["case"]]
            if task["component"] == "vae":
                errors = level_errors(results[name], expected)
                print(f"{name}: worst {errors.max():.3f}, mean {errors.mean():.3f} levels")
                most_worst, most_mean = h3_cases.LEVEL_BOUNDS[task["exact"]]
                assert errors.max() < most_worst, name
                assert errors.mean() < most_mean, name
            else:
                error = relative_error(results[name], expected)
                print(f"{name}: {error:.1e}")
                # A repack's weights are not BF16 numbers, so unpacking rounds them too.
                native = 5e-2 if task["repack"] else 2e-2
                assert error < (2e-5 if task["exact"] else native), name


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("tiny"), "tiny", TINY_CASES)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("wide"), "wide", WIDE_CASES)


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    return tiny.run(tmp_path_factory.mktemp("alone"), 1, "cpu")


def test_components_match_the_references(tiny, alone):
    tiny.check(alone)


@pytest.mark.parametrize("ranks", [2, *(pytest.param(count, marks=LONG) for count in (3, 9))])
def test_several_ranks_match_too_and_exact_results_keep_their_bits(tiny, alone, tmp_path, ranks):
    shared = tiny.run(tmp_path, ranks, "cpu")
    tiny.check(shared)
    for name in [name for name in shared if name.endswith("exact")]:
        assert np.array_equal(shared[name], alone[name]), name


@LONG
def test_real_widths_match_the_references(wide, tmp_path):
    wide.check(wide.run(tmp_path, 1, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("size", ["tiny", "wide"])
def test_on_a_gpu(request, tmp_path, size, ranks):
    rig = request.getfixturevalue(size)
    rig.check(rig.run(tmp_path, ranks, "cuda"))


@pytest.mark.parametrize(
    ("component", "changes"),
    [("text_encoder", {"num_hidden_layers": 64}), ("vae", {"decoder_num_layers": 36})],
)
def test_the_releases_own_tensor_names_are_all_used_or_known(tmp_path, component, changes):
    index = json.loads(shared_data(f"h3/{component}.index.json").read_text())["weight_map"]
    model = h3_cases.write_model(tmp_path / "model", {component: changes})
    tensors = h3_layouts.read_floats(model / component)
    assert tensors.keys() <= index.keys()
    for path in (model / component).glob("*.safetensors*"):
        path.unlink()
    whole = {name: tensors.get(name, np.zeros(1, np.float32)) for name in index}
    h3_layouts.write_file(model / component / "model.safetensors", whole)
    shoal("check", model)


@pytest.mark.parametrize(
    ("component", "changes", "message"),
    [
        ("text_encoder", {"num_hidden_layers": 49}, "conditioned on layer 50"),
        ("text_encoder", {"hidden_size": 128}, "128 channels, and the denoiser has 64"),
        ("text_encoder", {"num_key_value_heads": 4}, "k_proj"),
        ("vae", {"latents_std": [1]}, "latents_std must list 24 numbers"),
        ("vae", {"clip_length": 13}, "clip_length"),
        ("vae", {"vae_tile_overlap_min": 64}, "smaller vae_tile_overlap_min"),
        ("vae", {"decoder_rope_dim_ratio": 0.5}, "multiple of 6"),
        ("vae", {"decoder_num_layers": 1}, "decoder.transformer_blocks.1."),
        ("audio_vae", {"decoder_rates": [5, 5, 2, 8]}, "must multiply to 800"),
        ("audio_vae", {"decoder_kernel_sizes": [9, 9, 4]}, "decoder_kernel_sizes"),
        ("audio_vae", {"resblock_dilation_sizes": [[1], "3"]}, "resblock_dilation_sizes"),
        ("audio_vae", {"sampling_rate": 44100}, "sampling_rate"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(tiny, tmp_path, component, changes, message):
    model = shutil.copytree(tiny.model, tmp_path / "model")
    h3_cases.change_config(model, component, changes)
    result = shoal("check", model, check=False)
    assert result.returncode != 0
    assert message in result.stderr
    assert component in result.stderr


def test_a_rotation_of_another_length_is_refused(tiny, tmp_path):
    floats = h3_layouts.read_floats(tiny.model / "text_encoder")
    tensors = h3_layouts.repacked_text(floats, "int8_convrot")
    tensors["model.layers.3.mlp.up_proj.comfy_quant"] = h3_layouts.label(
        format="int8_tensorwise", convrot=True, convrot_groupsize=16
    )
    file = h3_layouts.write_file(tmp_path / "text.safetensors", tensors)
    result = shoal("check", tiny.model, "--text-encoder", file, check=False)
    assert result.returncode != 0
    assert "model.layers.3.mlp.up_proj has a convrot_groupsize" in result.stderr
