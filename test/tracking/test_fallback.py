"""Tests the tiny network's fallback to `small`: which frames use it, and how many inferences it runs."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import render_images
from scipy.spatial.transform import Rotation

from xfeat_ros import Tracker, TrackerConfig
from xfeat_ros.evaluation import scene
from xfeat_ros.features.extractor import Extractor
from xfeat_ros.features.frame import Extraction
from xfeat_ros.features.image import prepare_image
from xfeat_ros.tracking.relocalisation import CANDIDATES_PER_FRAME

PERIOD_NS = 100_000_000


def track_and_count_fallback_runs(tracker, images, stamps_ns):
    """Return the results, and for each frame the number of inferences of the fallback network."""
    fallback = tracker._extractor.network.fallback
    run_counts = []
    results = []
    run_cells = fallback._run_cells

    def count_run(network_input):
        run_counts[-1] += 1
        return run_cells(network_input)

    fallback._run_cells = count_run
    for image, stamp_ns in zip(images, stamps_ns, strict=True):
        run_counts.append(0)
        results.append(tracker.track(image, stamp_ns))
    return results, run_counts


@pytest.mark.parametrize("mode", ["sparse", "semi_dense", "auto"])
def test_ordinary_frames_do_not_need_the_fallback(walk, mode):
    tracker = Tracker(scene.CAMERA, TrackerConfig(mode=mode))
    results, run_counts = track_and_count_fallback_runs(tracker, walk[0], range(0, 12 * PERIOD_NS, PERIOD_NS))
    assert run_counts == 12 * [0]
    assert all(result.relative_pose is not None for result in results[1:])


@pytest.mark.parametrize(("camera", "matcher"), [(None, "nearest"), (scene.CAMERA, "lighterglue")])
def test_settings_without_a_prediction_do_not_need_the_fallback(walk, camera, matcher):
    tracker = Tracker(camera, TrackerConfig(matcher=matcher, max_keypoints=512))
    results, run_counts = track_and_count_fallback_runs(tracker, walk[0][:4], range(0, 4 * PERIOD_NS, PERIOD_NS))
    assert run_counts == 4 * [0]
    assert min(result.num_inliers for result in results[1:]) > 100


def test_an_unpredicted_step_is_tracked_by_the_fallback_within_the_same_call(walk):
    rotated_pose = walk[1][3].copy()
    rotated_pose[:3, :3] = rotated_pose[:3, :3] @ Rotation.from_euler("y", 20, degrees=True).as_matrix()
    images = [*walk[0][:4], *render_images(scene.build_room(), [rotated_pose])]
    results, run_counts = track_and_count_fallback_runs(
        Tracker(scene.CAMERA), images, range(0, 5 * PERIOD_NS, PERIOD_NS)
    )
    assert run_counts[3] == 0 < run_counts[4] <= 2
    expected = np.linalg.solve(walk[1][results[4].keyframe_index], rotated_pose)
    np.testing.assert_allclose(results[4].relative_pose[:3, :3], expected[:3, :3], atol=0.01)


def test_the_fallback_runs_a_bounded_number_of_times_on_lost_frames(walk):
    images = [*walk[0], *(np.ascontiguousarray(image[::-1]) for image in walk[0][:3]), *4 * [0 * walk[0][0]]]
    _, run_counts = track_and_count_fallback_runs(Tracker(scene.CAMERA), images, range(0, 19 * PERIOD_NS, PERIOD_NS))
    # One inference each for the frame, its keyframe, the older candidates and the two scales of the semi-dense retry.
    assert 0 < max(run_counts[12:15]) <= 2 + CANDIDATES_PER_FRAME + 2
    assert run_counts[15:] == 4 * [0]


@pytest.mark.parametrize(("mode", "two_scales"), [("sparse", False), ("semi_dense", False), ("semi_dense", True)])
@pytest.mark.parametrize("size", [(640, 480), (333, 217)])
def test_fallback_descriptors_equal_those_of_the_small_network_at_the_same_points(walk, mode, two_scales, size):
    image = prepare_image(walk[0][0][: size[1], : size[0]], 640 * 480)
    small = Extractor(TrackerConfig(network="small", two_scales=two_scales)).extract(image, mode)
    undescribed = Extraction(image, replace(small, descriptors=np.zeros_like(small.descriptors)))
    described = Extractor(TrackerConfig()).describe_with_fallback(undescribed).features
    assert np.array_equal(described.keypoints, small.keypoints)
    np.testing.assert_allclose(described.descriptors, small.descriptors, atol=1e-4)
