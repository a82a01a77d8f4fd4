"""The launch files, run with launch_pytest or expanded without starting their processes."""

import os
import re
from pathlib import Path

import clips
import pytest
from ament_index_python import get_package_share_directory
from nav_msgs.msg import Odometry
from rcl_interfaces.srv import GetParameters
from xfeat_ros.msg import Matches

from xfeat_ros.io.camera_info import build_stereo_info_fields
from xfeat_ros.ros.parameter_file import read_parameters

# In the project's root, `launch/` imports as an empty namespace package, so check for launch_ros first.
SKIP_REASON = "needs ROS 2's launch packages, which the wheels lack"
pytest.importorskip("launch_ros", reason=SKIP_REASON)
launch_pytest = pytest.importorskip("launch_pytest", reason=SKIP_REASON)
launch = pytest.importorskip("launch")


def make_launch_description(rig, name="tracker", **arguments):
    file = Path(get_package_share_directory("xfeat_ros"), "launch", f"{name}.launch.py")
    source = launch.launch_description_sources.PythonLaunchDescriptionSource(str(file))
    arguments["namespace"] = rig.get_namespace()
    include = launch.actions.IncludeLaunchDescription(source, launch_arguments=arguments.items())
    return launch.LaunchDescription([include, launch_pytest.actions.ReadyToTest()])


@launch_pytest.fixture
def with_defaults(rig):
    return make_launch_description(rig)


@launch_pytest.fixture
def with_arguments(rig, tmp_path):
    (file := tmp_path / "own.yaml").write_text(
        "/**:\n  ros__parameters:\n    max_keypoints: 500\n    queue_frames: true\n"
    )
    overrides = {"mode": "sparse", "use_sim_time": "true", "network": "xfeat", "recovery": "lighterglue"}
    return make_launch_description(rig, image_topic="front/image_rect", params_file=str(file), **overrides)


@pytest.mark.launch(fixture=with_defaults)
def test_the_defaults_track_a_camera(rig, walk):
    rig.connect_camera()
    rig.publish_camera_info()
    assert [rig.track_image(image).state for image in walk[0][:2]] == [Matches.INITIALIZING, Matches.TRACKING]


@pytest.mark.launch(fixture=with_arguments)
def test_arguments_reach_the_node(rig, walk):
    rig.connect_camera(topic="front/image_rect")
    rig.publish_camera_info(topic="front/camera_info")
    matches = [rig.track_image(image) for image in walk[0][:2]][-1]
    assert (matches.state, matches.num_keypoints) == (Matches.TRACKING, 500)
    names = ["use_sim_time", "queue_frames", "network", "recovery"]
    values = rig.call_service(GetParameters, "get_parameters", GetParameters.Request(names=names)).values
    assert [value.bool_value or value.string_value for value in values] == [True, True, "xfeat", "lighterglue"]


@launch_pytest.fixture
def with_stereo(rig):
    return make_launch_description(
        rig, sensor="stereo", image_topic="rig/left/image_rect", base_frame="camera_optical_frame"
    )


@launch_pytest.fixture
def with_depth(rig):
    return make_launch_description(
        rig, sensor="rgbd", depth_topic="aligned", base_frame="camera_optical_frame", odom_frame="vo"
    )


def track_two_pairs(rig, sensor, metric_walks, topics):
    """Track the first two frames of `sensor`, published on `topics`, and return the second `Odometry` message."""
    pytest.importorskip("message_filters", reason="needs message_filters, which the wheels lack")
    camera, frames = metric_walks[sensor]
    odometry = rig.collect_messages(Odometry, "xfeat/odom")
    rig.connect_pair(sensor, camera, topics)
    assert [rig.track_pair(frame).state for frame in frames[:2]] == [Matches.INITIALIZING, Matches.TRACKING]
    rig.wait_until(lambda: len(odometry) == 2)
    return odometry[1]


@pytest.mark.launch(fixture=with_stereo)
def test_the_right_camera_topics_are_derived_from_the_left_ones(rig, metric_walks):
    topics = [f"rig/{side}/{name}" for name in ("camera_info", "image_rect") for side in ("left", "right")]
    assert track_two_pairs(rig, "stereo", metric_walks, topics).header.frame_id == "odom"


@pytest.mark.launch(fixture=with_depth)
def test_the_depth_topic_and_the_odometry_frame_are_configurable(rig, metric_walks):
    topics = ["camera/camera_info", "camera/image_raw", "aligned"]
    assert track_two_pairs(rig, "rgbd", metric_walks, topics).header.frame_id == "vo"


@launch_pytest.fixture
def with_realsense(rig):
    return make_launch_description(rig, preset="realsense", base_frame="camera_optical_frame")


@launch_pytest.fixture
def with_stereo_rig(rig):
    return make_launch_description(rig, preset="stereo_rig", base_frame="camera_optical_frame")


@launch_pytest.fixture
def with_two_cameras(rig):
    return make_launch_description(rig, "cameras", **{"rear.preset": "usb_camera", "threads": "1"})


@pytest.mark.launch(fixture=with_realsense)
def test_the_realsense_preset_subscribes_to_the_driver_topics(rig, metric_walks):
    names = ["color/camera_info", "color/image_raw", "aligned_depth_to_color/image_raw"]
    assert track_two_pairs(rig, "rgbd", metric_walks, [f"camera/camera/{name}" for name in names]).pose.pose.position.y


@pytest.mark.launch(fixture=with_stereo_rig)
def test_the_stereo_preset_subscribes_to_left_and_right(rig, metric_walks):
    topics = [f"{side}/{name}" for name in ("camera_info", "image_raw") for side in ("left", "right")]
    assert track_two_pairs(rig, "stereo", metric_walks, topics).pose.pose.position.y


@pytest.mark.launch(fixture=with_two_cameras)
def test_two_cameras_are_tracked_independently(rig, walk):
    front, rear = (type(rig)(f"{rig.get_namespace()}/{name}") for name in ("front", "rear"))
    for camera_rig, prefix in ((front, "camera/"), (rear, "")):
        camera_rig.connect_camera(topic=f"{prefix}image_raw")
        camera_rig.publish_camera_info(topic=f"{prefix}camera_info")
    for index in range(3):
        outputs = front.track_image(walk[0][index]), rear.track_image(walk[0][-1 - index])
    assert [(matches.state, matches.frame_index) for matches in outputs] == [(Matches.TRACKING, 2)] * 2
    assert outputs[0].pose.position.x > 0 > outputs[1].pose.position.x
    request = GetParameters.Request(names=["mode", "odom_frame"])
    values = [
        value.string_value
        for camera_rig in (front, rear)
        for value in camera_rig.call_service(GetParameters, "get_parameters", request).values
    ]
    assert values == ["sparse", "front_odom", "auto", "rear_odom"]
    front.destroy_node()
    rear.destroy_node()


@pytest.mark.parametrize(
    "arguments",
    [
        {"params_file": "missing.yaml"},
        {"preset": "kinect"},
        {"name": "cameras", "publish_tf": "true"},
        {"name": "cameras", "side.sensor": "rgbd"},
        {"name": "cameras", "publish_tf": "yes"},
        {"name": "cameras", "front.max_keypoints": "500"},
    ],
)
def test_a_bad_argument_stops_the_launch(rig, arguments):
    service = launch.LaunchService()
    service.include_launch_description(make_launch_description(rig, **arguments).entities[0])
    assert service.run() == 1


@pytest.mark.parametrize(
    ("arguments", "file_content", "expected_frames"),
    [
        ({"odom_frame": "odom"}, "", ["odom", "odom"]),
        ({"odom_frame": "vo", "rear.odom_frame": "odom"}, "", ["vo", "odom"]),
        ({}, "/**: {ros__parameters: {odom_frame: odom}}", ["front_odom", "rear_odom"]),
        ({}, "/rear/xfeat: {ros__parameters: {odom_frame: vo}}", ["front_odom", None]),
    ],
)
def test_several_cameras_use_the_configured_odometry_frame(tmp_path, arguments, file_content, expected_frames):
    (file := tmp_path / "parameters.yaml").write_text(file_content)
    _, groups = expand_launch_file("cameras", params_file=str(file), **arguments)
    assert [(arguments | get_tracker_arguments(group)).get("odom_frame") for group in groups] == expected_frames


def test_a_parameter_file_cannot_make_two_cameras_publish_tf(tmp_path):
    (file := tmp_path / "parameters.yaml").write_text("/**: {ros__parameters: {publish_tf: true}}")
    with pytest.raises(ValueError, match="one parent"):
        expand_launch_file("cameras", params_file=str(file))


@pytest.mark.parametrize(("preset", "frame"), [("", "odom_unscaled"), ("realsense", "odom")])
def test_the_rviz_fixed_frame_is_the_frame_of_the_landmarks(preset, frame):
    context, (_, rviz) = expand_launch_file("tracker", rviz="true", preset=preset)
    _, file, _, fixed_frame = (launch.utilities.perform_substitutions(context, argument) for argument in rviz.cmd[1:5])
    assert (Path(file).is_file(), fixed_frame) == (True, frame)


def get_replay_actions(tmp_path, **arguments):
    """Return (context, actions) of `replay.launch.py`: its exit handler and first processes. None is started."""
    return expand_launch_file("replay", bag=str(tmp_path / "bag"), output=str(tmp_path / "out"), **arguments)


def get_tracker_arguments(group):
    return next(
        dict(entity.launch_arguments) for entity in group.get_sub_entities() if hasattr(entity, "launch_arguments")
    )


def expand_launch_file(name, **arguments):
    """Evaluate `{name}.launch.py` with `arguments`, and return (context, actions) without executing the actions."""
    file = Path(get_package_share_directory("xfeat_ros"), "launch", f"{name}.launch.py")
    *declarations, opaque_function = launch.launch_description_sources.get_launch_description_from_python_launch_file(
        str(file)
    ).entities
    context = launch.LaunchContext()
    context.launch_configurations.update(arguments)
    for declaration in declarations:
        declaration.visit(context)
    return context, opaque_function.visit(context)


def test_replay_plays_only_the_camera_and_ground_truth_and_then_shuts_down(tmp_path, walk):
    other_messages = [("/cmd_vel", "geometry_msgs/msg/Twist", 0, {}), ("/odom", "nav_msgs/msg/Odometry", 0, {})]
    other_messages.append(("/goal_pose", "geometry_msgs/msg/PoseStamped", 0, {}))
    clips.write_bag(tmp_path / "bag", [*clips.generate_camera_messages(walk[0][:1]), *other_messages])
    context, (registration, group, record, ready, _) = get_replay_actions(tmp_path)

    def get_command(action):
        return [launch.utilities.perform_substitutions(context, argument) for argument in action.cmd]

    def handle_exit(action, exit_status=0):
        event = launch.events.process.ProcessExited(
            action=action, name="", cmd=[], cwd=None, env=None, pid=0, returncode=exit_status
        )
        return registration.event_handler.handle(event, context)

    assert get_tracker_arguments(group)["image_topic"] == "/cam/image_raw/compressed"
    topic_pattern = get_command(record)[-1]
    is_recorded = [bool(re.search(topic_pattern, topic)) for topic in ("/xfeat/matches", "/odom", "/xfeat/tracks")]
    assert is_recorded == [True, True, False]
    (play,) = handle_exit(ready)
    assert get_command(play)[-4:] == ["--topics", "/cam/image_raw/compressed", "/cam/camera_info", "/odom"]
    assert "--clock" in get_command(play)
    domains = set()
    for action in (play, record, ready):
        variables = ([launch.utilities.perform_substitutions(context, part) for part in pair] for pair in action.env)
        domains.add(dict(variables)["ROS_DOMAIN_ID"])
    assert len(domains) == 1
    assert os.environ["ROS_DOMAIN_ID"] not in domains
    assert isinstance(handle_exit(*handle_exit(play))[-1], launch.actions.Shutdown)
    with pytest.raises(RuntimeError, match="ended early"):
        handle_exit(play, 1)


def test_replay_detects_a_stereo_bag(tmp_path, metric_walks):
    camera, (frame, *_) = metric_walks["stereo"]
    sides = zip(("image", "right"), ("/left", "/right"), build_stereo_info_fields(camera), strict=True)
    clips.write_bag(
        tmp_path / "bag",
        [
            message
            for key, prefix, info in sides
            for message in clips.generate_camera_messages([frame[key]], prefix, 0, info)
        ],
    )
    arguments = get_tracker_arguments(get_replay_actions(tmp_path)[1][1])
    assert (arguments["sensor"], arguments["right_topic"]) == ("stereo", "/right/image_raw/compressed")


def test_replay_lists_the_candidates_when_the_image_topic_is_ambiguous(tmp_path, walk):
    clips.write_bag(
        tmp_path / "bag",
        [*clips.generate_camera_messages(walk[0][:1], "/a"), *clips.generate_camera_messages(walk[0][:1], "/b")],
    )
    with pytest.raises(ValueError, match=r"image_topic.*/a/image_raw"):
        get_replay_actions(tmp_path)


def test_the_replays_tracker_runs_in_the_replays_domain_and_not_in_the_callers(tmp_path, walk):
    clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0][:1]))
    context, (_, group, *_) = get_replay_actions(tmp_path, domain_id="101")
    caller_domain_id = os.environ["ROS_DOMAIN_ID"]
    tracker_domain_ids = []
    for action in group.get_sub_entities():
        tracker_domain_ids += (
            [context.environment["ROS_DOMAIN_ID"]]
            if hasattr(action, "launch_arguments")
            else action.visit(context) or []
        )
    assert (tracker_domain_ids, os.environ["ROS_DOMAIN_ID"]) == (["101"], caller_domain_id)
    with pytest.raises(ValueError, match="other than this shell's"):
        get_replay_actions(tmp_path, domain_id=caller_domain_id)


@pytest.mark.parametrize(
    ("preset", "sensor", "topics"),
    [
        ("usb_cam", "mono", ["camera1/image_raw", "camera1/camera_info"]),
        (
            "realsense_infra",
            "stereo",
            [f"camera/camera/infra{k}/{name}" for k in "12" for name in ("image_rect_raw", "camera_info")],
        ),
        (
            "zed",
            "rgbd",
            [
                f"zed/zed_node/{name}"
                for name in ("rgb/color/rect/image", "rgb/color/rect/camera_info", "depth/depth_registered")
            ],
        ),
        ("oak_d_v3", "rgbd", ["oak/rgb/image_raw", "oak/rgb/camera_info", "oak/stereo/image_raw"]),
        ("oak_d", "rgbd", ["oak/rgb/image_rect", "oak/rgb/camera_info", "oak/stereo/image_raw"]),
    ],
)
def test_each_preset_remaps_to_its_driver_topics(preset, sensor, topics):
    context, (node,) = expand_launch_file("tracker", preset=preset)
    node._perform_substitutions(context)
    assert set(topics) <= {target for _, target in node.expanded_remapping_rules}
    preset_path = Path(get_package_share_directory("xfeat_ros"), "config/presets", f"{preset}.yaml")
    assert read_parameters(preset_path)["sensor"] == sensor
