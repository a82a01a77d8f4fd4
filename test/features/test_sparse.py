import sys

import numpy as np
import pytest

from xfeat_ros import InputError, Tracker, TrackerConfig
from xfeat_ros.features.extractor import Extractor
from xfeat_ros.features.image import prepare_image
from xfeat_ros.utils.images import rescale_points
from xfeat_ros.utils.jit import load_kernels


def test_sparse_extraction_makes_fewer_than_90_calls_on_the_calling_thread(walk):
    load_kernels()
    extractor = Extractor(TrackerConfig(threads=2))
    extractor.extract(prepare_image(walk[0][0], 640 * 480), "sparse")
    image = walk[0][1]
    events = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        extractor.extract(prepare_image(image, 640 * 480), "sparse")
    finally:
        sys.setprofile(None)
    assert events.count("call") + events.count("c_call") < 90


@pytest.mark.parametrize("network", ["tiny", "small"])
def test_features_do_not_depend_on_the_thread_count(walk, network):
    expected, *others = (
        Extractor(TrackerConfig(network=network, threads=threads)).extract(
            prepare_image(walk[0][0], 640 * 480), "sparse"
        )
        for threads in (1, 2, 3)
    )
    for actual in others:
        assert np.array_equal(actual.keypoints, expected.keypoints)
        assert np.array_equal(actual.descriptors, expected.descriptors)


def test_keypoints_cover_the_low_contrast_half_of_an_image(walk):
    image = walk[0][0].copy()
    image[:, 320:] = image[:, 320:] // 6 + 100
    features = Tracker(None).track(image, 0).features
    assert len(features) == 1024
    assert np.histogram2d(*features.keypoints.T, bins=4, range=[[0, 640], [0, 480]])[0].min() >= 15
    assert np.linalg.norm(features.descriptors, axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("size", [(641, 479), (752, 480), (1920, 1080), (3840, 2160), (1241, 376)])
def test_scaling_keeps_pixel_centres(size):
    centre = np.array([size[0] * 0.3, size[1] * 0.8])
    x, y = (np.exp(-(((np.arange(n) - c) / (size[1] / 30)) ** 2)) for n, c in zip(size, centre, strict=True))
    working_image = prepare_image((250 * np.outer(y, x)).astype(np.uint8), 640 * 480)
    network_inputs = [
        working_image.compute_network_input(working_image.network_size, stride_px) for stride_px in (1, 2)
    ]
    for image in (working_image.smooth, *network_inputs):
        weights = (image - image.min()).astype(float)
        centroid = [(weights.sum(axis) * np.arange(image.shape[1 - axis])).sum() / weights.sum() for axis in (0, 1)]
        assert rescale_points(np.array(centroid), image.shape[::-1], size) == pytest.approx(centre, abs=0.1)
    assert network_inputs[0].size <= 640 * 480


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (None, "must be an array"),
        (np.zeros((48, 64, 2), np.uint8), "channels"),
        (np.zeros((0, 0), np.uint8), "0x0"),
        (np.zeros((40, 9000), np.uint8), "9000x40"),
        (np.full((48, 64), np.nan), "NaN"),
        (np.zeros((48, 64), bool), "bool"),
    ],
)
def test_invalid_images_are_rejected_with_the_cause(image, expected_message):
    with pytest.raises(InputError, match=expected_message):
        prepare_image(image, 640 * 480)
