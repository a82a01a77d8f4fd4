"""`network`: the built-in weights, a file from `train`, and a checkpoint of the authors' training code."""

import io
import json
import zipfile
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from xfeat_ros import InputError, Tracker, TrackerConfig
from xfeat_ros.features.image import prepare_image
from xfeat_ros.features.network import compile_network
from xfeat_ros.features.networks.loading import load_network
from xfeat_ros.features.weights import BUILT_IN_PATHS, load_weights
from xfeat_ros.features.weights_file import parse_weights

TINY_PATH = BUILT_IN_PATHS["tiny"]
BUILT_IN_NETWORKS = pytest.mark.parametrize("name", BUILT_IN_PATHS)


def extract_features(image, **settings):
    return Tracker(None, TrackerConfig(**settings)).track(image, 0).features


def serialise_checkpoint(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def load_authors_state(**overrides):
    """Return the authors' state_dict with `overrides` applied. An override of None removes its tensor."""
    state = torch.load(io.BytesIO(load_weights("xfeat").content), map_location="cpu")
    return {name: value for name, value in (state | overrides).items() if value is not None}


def build_modified_archive(members):
    """Return the content of tiny's weights file with `members` added or replaced."""
    with zipfile.ZipFile(TINY_PATH) as old, zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | members).items():
            new.writestr(name, content)
    return file.getvalue()


@BUILT_IN_NETWORKS
def test_the_built_in_weights_are_under_3_mb_and_trained_on_procedural_images(name):
    assert BUILT_IN_PATHS[name].stat().st_size < 3_000_000
    with zipfile.ZipFile(BUILT_IN_PATHS[name]) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    assert (manifest["format_version"], manifest["architecture"]) == (1, name)
    assert (manifest["training"]["pictures"], manifest["training"]["start"]) == ("procedural", "random")


@pytest.mark.parametrize(
    ("backend", "precision", "max_relative_error"),
    [("torch", "fp32", 1e-4), ("openvino", "fp32", 1e-4), ("openvino", "int8", 0.2)],
)
@pytest.mark.parametrize("size", [(640, 480), (32, 64)])
@BUILT_IN_NETWORKS
def test_the_built_in_inference_graphs_match_the_pytorch_definitions(
    walk, name, size, backend, precision, max_relative_error
):
    image = prepare_image(cv2.cvtColor(walk[0][0][: size[1], : size[0]], cv2.COLOR_BGR2GRAY), 640 * 480)
    with torch.no_grad():
        outputs = load_network(load_weights(name))(torch.from_numpy(image.compute_network_input(size))[None, None])
    descriptors = outputs[0][0].permute(1, 2, 0).numpy()
    reliability = outputs[1][0, 0].sigmoid().numpy()
    pairs = descriptors.reshape(-1, 64)[np.random.default_rng(0).integers(reliability.size, size=(2, 400))]
    expected_offsets = compile_network(name, "torch", "fp32", 2, "").compute_offsets(*pairs)

    network = compile_network(name, backend, precision, 2, "")
    network_input = image.compute_network_input(size)
    if name == "tiny":  # Halved in floats, as in training. The tracker's own input is rounded to 8 bits.
        network_input = cv2.resize(network_input, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    cells = network.compute_cell_maps(network_input)
    centres = np.ascontiguousarray(8 * np.argwhere(reliability >= 0)[:, ::-1] + 3.5, np.float32)
    for actual, expected in (
        (cells.compute_cell_descriptors(centres), descriptors.reshape(-1, 64)),
        (cells.reliability, reliability),
        (network.compute_corner_probabilities(network_input), outputs[2][0, 0].numpy()),
        (network.compute_offsets(*pairs), expected_offsets),
    ):
        assert np.linalg.norm(actual - expected) < max_relative_error * np.linalg.norm(expected)


@pytest.mark.parametrize("names", [("small", "xfeat"), ("tiny", "xfeat"), ("tiny", "small")])
def test_the_built_in_networks_descriptors_are_in_xfeats_space(walk, names):
    first, second = (extract_features(walk[0][0], network=name, mode="semi_dense") for name in names)
    nearest_indices = (first.descriptors[:1000] @ second.descriptors.T).argmax(axis=1)
    assert np.mean((first.keypoints[:1000] == second.keypoints[nearest_indices]).all(axis=1)) > 0.8


def test_two_checkpoints_at_one_path_do_not_share_a_converted_model(walk, tmp_path, monkeypatch):
    original = extract_features(walk[0][0], network="xfeat")
    path = tmp_path / "xfeat_default_500.pth"
    monkeypatch.setenv("XFEAT_CACHE_DIR", str(tmp_path / "cache"))
    path.write_bytes(serialise_checkpoint(load_authors_state()))
    assert np.array_equal(extract_features(walk[0][0], network=str(path)).descriptors, original.descriptors)
    path.write_bytes(serialise_checkpoint(load_authors_state(**{"block_fusion.2.bias": torch.full((64,), 100.0)})))
    assert extract_features(walk[0][0], network=str(path)).descriptors.min() > 0 > original.descriptors.min()


def test_the_network_changes_while_running_within_one_segment(walk):
    tracker = Tracker(None)
    results = []
    for index, network in enumerate(
        ["tiny", "tiny", "small", "small", "xfeat", "xfeat", "small", "tiny", "xfeat", "tiny"]
    ):
        tracker.configure(replace(tracker.config, network=network))
        results.append(tracker.track(walk[0][index], index))
    assert results[-1].segment == 0
    assert min(result.num_inliers for result in results[1:]) > 100


@pytest.mark.parametrize(
    ("create_content", "expected_message"),
    [
        (lambda: b"", "is neither weights from"),
        (lambda: b"<html>Not found</html>", "is neither weights from"),
        (lambda: TINY_PATH.read_bytes()[:-5000], "damaged or incomplete"),
        (lambda: build_modified_archive({"manifest.json": '{"format_version": 2}'}), "format version 2.*upgrade"),
        (lambda: build_modified_archive({"manifest.json": '{"format_version": 1, "architecture": "huge"}'}), "'huge'"),
        (lambda: build_modified_archive({"manifest.json": "[]"}), "damaged"),
        (
            lambda: build_modified_archive({"openvino/refiner-int8": "<", "openvino/refiner-fp32": "<"}),
            "OpenVINO .* cannot read",
        ),
        (lambda: build_modified_archive({"padding": bytes(20 << 20)}), "unpacks to more than"),
        (lambda: serialise_checkpoint([1, 2]), "more than the tensors"),
        (lambda: serialise_checkpoint({"fc.weight": torch.zeros(3)}), "does not fit the xfeat network"),
        (lambda: serialise_checkpoint(load_authors_state(**{"skip1.1.bias": None})), "'skip1.1.bias' is missing"),
        (lambda: serialise_checkpoint(load_authors_state(**{"skip1.1.bias": torch.zeros(3)})), "differs in shape"),
        (lambda: serialise_checkpoint(load_authors_state(**{"skip1.1.bias": torch.full((24,), torch.nan)})), "NaN"),
    ],
)
def test_an_invalid_weights_file_is_rejected_with_its_path_and_the_cause(tmp_path, create_content, expected_message):
    (path := tmp_path / "mine.npz").write_bytes(create_content())
    with pytest.raises(InputError, match=expected_message) as caught:
        Tracker(None, TrackerConfig(network=str(path)))
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("network", ["smal", "", "."])
def test_an_unknown_network_name_is_rejected_with_the_choices(network):
    with pytest.raises(InputError, match="must be tiny, small, xfeat or a weights file"):
        Tracker(None, TrackerConfig(network=network))


@pytest.mark.parametrize("seed", range(4))
def test_a_flipped_bit_is_rejected_or_leaves_the_weights_unchanged(seed):
    random = np.random.default_rng(seed)
    clean = load_weights("small")
    for is_near_end in (False, True) * 8:  # The ZIP central directory is at the end.
        content = bytearray(clean.content)
        content[-random.integers(1, 6000 if is_near_end else len(content))] ^= 1 << random.integers(8)
        try:
            weights = parse_weights(bytes(content), "mine.npz")
        except InputError as error:
            assert "mine.npz" in str(error)
        else:
            assert weights.openvino_graphs == clean.openvino_graphs
            assert all(np.array_equal(weights.state[name], values) for name, values in clean.state.items())


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "mine.pth").write_bytes(serialise_checkpoint(Payload()))
    with pytest.raises(InputError, match="Pickled code is never run"):
        Tracker(None, TrackerConfig(network=str(tmp_path / "mine.pth")))
    assert not (tmp_path / "ran").exists()
