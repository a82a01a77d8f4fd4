import cv2
import numpy as np
import pytest

from xfeat_ros.features.image import prepare_image
from xfeat_ros.features.network import compile_network
from xfeat_ros.features.peaks import find_corner_candidates, find_peaks


def find_candidates(probabilities, stride_px):
    if stride_px == 2:
        return find_corner_candidates(probabilities.astype(np.float32))
    reliability = np.ones([side // 8 for side in probabilities.shape], np.float32)
    return find_peaks(probabilities.astype(np.float32), reliability)


@pytest.mark.parametrize("seed", range(3))
def test_peaks_of_a_full_resolution_map_are_its_local_maxima(seed):
    values = np.random.default_rng(seed).random((544, 96), np.float32) ** 60
    is_peak = (values == cv2.dilate(values, np.ones((5, 5)))) & (values > 0.05)
    assert np.array_equal(find_candidates(values, 1)[0], np.argwhere(is_peak[1:-1, 1:-1])[:, ::-1] + 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_peak_of_a_half_resolution_map_has_sub_pixel_accuracy(seed):
    centre = np.random.default_rng(seed).uniform(20, 44, 2)
    x, y = (np.exp(-(((2 * np.arange(32) + 0.5 - coordinate) / 4) ** 2)) for coordinate in centre)
    points, scores = find_candidates(np.outer(y, x), 2)
    assert points[scores.argmax()] == pytest.approx(centre, abs=0.15)


def test_a_constant_map_has_no_candidates():
    assert [len(find_candidates(np.full((64, 64), 0.5), stride)[0]) for stride in (1, 2)] == [0, 0]


@pytest.mark.parametrize("name", ["tiny", "small"])
def test_the_corner_head_ranks_a_uniform_squares_corners_above_its_edge_points(name):
    image = np.zeros((256, 256), np.uint8)
    image[63:191, 70:198] = 200
    network = compile_network(name, "auto", "auto", 2, "")
    network_input = network.compute_input(prepare_image(image, image.size), (256, 256))
    points, scores = find_candidates(network.compute_corner_probabilities(network_input), 2)
    is_interior = (abs(points - 128) < 110).all(axis=1)
    edge_distances_px = abs(abs(points[is_interior][np.argsort(-scores[is_interior])] - (133.5, 126.5)) - 64)
    assert edge_distances_px[:4].max() < 4
    assert len(edge_distances_px) > 40
    assert np.median(edge_distances_px[4:].min(axis=1)) < 0.5
