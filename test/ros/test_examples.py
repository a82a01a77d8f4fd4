"""The examples, each run as a separate process together with the node."""

import contextlib
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import scenes
from nav_msgs.msg import Path as PathMessage
from sensor_msgs.msg import Image
from xfeat_ros.msg import Matches

from xfeat_ros import Tracker, TrackerConfig
from xfeat_ros.evaluation import scene
from xfeat_ros.evaluation.paths import compute_ate_m
from xfeat_ros.io.messages import ResultMessages, build_pose_matrix, read_stamp_ns
from xfeat_ros.ros.messages import fill_message

EXAMPLES = Path(__file__).parents[2] / "examples"
LAP_FRAME_COUNT = 100


@pytest.fixture
def example(rig, tmp_path):
    """Return a function that starts an example and waits until it subscribes. Its stdout goes to `example.log`."""
    with contextlib.ExitStack() as stack:

        def start_example(name):
            log = stack.enter_context((tmp_path / "example.log").open("w"))
            process = subprocess.Popen([sys.executable, EXAMPLES / name, "--ros-args", *rig.ros_args], stdout=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            rig.wait_until(lambda: rig.count_subscribers("xfeat/matches") == 2 or process.poll() is not None)
            assert process.poll() is None
            return process

        yield start_example


def wait_for_output(rig, read_log, track_blank_frame):
    """Track blank frames until the example has printed: the node may discover it later than the rig has."""
    while not rig.spin_until(read_log, 0.1):
        assert track_blank_frame().frame_index < 300


def test_the_subscriber_prints_each_frame_without_loading_the_trackers_libraries(rig, start, example, walk, tmp_path):
    start()
    process = example("subscriber.py")
    rig.connect_camera()
    rig.publish_camera_info()
    read_log = (tmp_path / "example.log").read_text
    wait_for_output(rig, read_log, lambda: rig.track_image(0 * walk[0][0]))
    last_matches = [rig.track_image(image) for image in walk[0][:2]][-1]
    rig.wait_until(lambda: f"frame {last_matches.frame_index}: {sum(last_matches.inliers)} inliers moved" in read_log())
    memory_maps = Path(f"/proc/{process.pid}/maps").read_text()
    assert not [name for name in ("torch", "openvino", "numba", "cv2") if f"/{name}/" in memory_maps]


def test_the_drawing_example_draws_on_the_cameras_image(rig, start, example, walk):
    if not (find_spec("cv_bridge") and find_spec("message_filters")) or np.__version__ >= "2":
        pytest.skip("needs cv_bridge, with the NumPy that it was built for, and message_filters")
    start()
    example("draw_matches.py")
    drawn_images = rig.collect_messages(Image, "drawn")
    rig.connect_camera()
    rig.publish_camera_info()
    for count, image in enumerate(walk[0][:2], 1):
        rig.track_image(image)
        rig.wait_until(lambda count=count: len(drawn_images) == count)
    drawn = np.reshape(drawn_images[1].data, image.shape)
    changed = (drawn != image).any(axis=2)
    assert changed.sum() > 1000
    assert (drawn[changed] == (0, 255, 0)).all()


def to_matrices(poses):
    return np.array([build_pose_matrix(pose.position, pose.orientation) for pose in poses])


@pytest.mark.parametrize("sensor", ["mono", "stereo", "rgbd"])
def test_the_back_end_halves_the_error_of_a_drifting_loop(rig, start, example, sensor, tmp_path):
    pytest.importorskip("gtsam")
    if sensor != "mono":
        pytest.importorskip("message_filters", reason="needs message_filters, which the wheels lack")
    start("-p", f"sensor:={sensor}", "-p", "base_frame:=''", "-p", "rectified:='false'")
    example("back_end")
    true_poses = np.array([scenes.compute_circuit_pose(i / LAP_FRAME_COUNT) for i in range(LAP_FRAME_COUNT + 15)])
    true_camera = scenes.STEREO if sensor == "stereo" else scene.CAMERA
    paths = rig.collect_messages(PathMessage, "back_end/path")
    miscalibrated_camera = replace(true_camera, D=np.array([0.01, 0, 0, 0, 0]))  # The distortion error causes drift.
    if sensor == "mono":
        rig.connect_camera()
        rig.publish_camera_info(miscalibrated_camera)
        track_frame, frames = rig.track_image, scenes.render_images(scene.build_room(), true_poses)
        blank_frame = 0 * frames[0]
    else:
        rig.connect_pair(sensor, miscalibrated_camera)
        track_frame, frames = rig.track_pair, scenes.render_metric_frames(scene.build_room(), true_poses, true_camera)
        blank_frame = {name: 0 * image for name, image in frames[0].items()}
    wait_for_output(rig, (tmp_path / "example.log").read_text, lambda: track_frame(blank_frame))
    outputs = list(map(track_frame, frames))

    keyframes = [matches for matches in outputs if matches.is_keyframe]
    stamps = [read_stamp_ns(keyframe.header.stamp) for keyframe in keyframes]
    rig.wait_until(lambda: paths and [read_stamp_ns(pose.header.stamp) for pose in paths[-1].poses] == stamps)
    # The distortion error also shortens stereo depths, which loop closure cannot observe, so stereo is scale-aligned.
    free_scale = sensor != "rgbd"
    true_poses = true_poses[[keyframe.frame_index - outputs[0].frame_index for keyframe in keyframes]]
    paths = [to_matrices(message.pose for message in path) for path in (keyframes, paths[-1].poses)]
    odometry_ate_m, optimised_ate_m = (compute_ate_m(path, true_poses, free_scale) for path in paths)
    fixed_scale_ates_m = [compute_ate_m(path, true_poses) for path in paths]
    print(sensor, "ATE in m:", odometry_ate_m, optimised_ate_m, "at a fixed scale:", *fixed_scale_ates_m)
    assert optimised_ate_m < odometry_ate_m / 2


def test_the_back_end_takes_its_odometry_from_the_adjusted_keyframe_poses(metric_walks, monkeypatch):
    pytest.importorskip("gtsam")
    monkeypatch.syspath_prepend(EXAMPLES / "back_end")
    graph = import_module("graph").Graph()
    camera, frames = metric_walks["rgbd"]
    tracker = Tracker(camera, TrackerConfig(sensor="rgbd", keyframe_parallax_deg=0.5))
    result_messages = ResultMessages()
    adjusted_poses = {}
    for index, frame in enumerate([*frames, frames[-1]]):
        result = tracker.track(stamp_ns=index * 10**8, **frame)
        message = fill_message(Matches(), result_messages.build_matches_fields(result, ""))
        graph.update_odometry(message)
        if result.is_keyframe:
            graph.add_keyframe(message)
            adjusted_poses[index] = tracker.snapshot().keyframes[-1].odom_from_camera
    keyframes = list(graph.keyframes.values())
    assert len(keyframes) > 1
    assert to_matrices([keyframes[-1].message.pose])[0] != pytest.approx(adjusted_poses[max(adjusted_poses)], abs=1e-6)
    for index, keyframe in graph.keyframes.items():
        assert keyframe.odometry.matrix() == pytest.approx(adjusted_poses[index], abs=1e-9)
