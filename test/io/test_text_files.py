"""Trajectory, calibration and parameter files, in the text variants that editors and spreadsheets save."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from clips import BODY_FROM_CAMERA, ROS_CALIBRATION, STAMPS_NS, write_file

from xfeat_ros import Camera, InputError
from xfeat_ros.evaluation.scene import CAMERA, build_pose, compute_walk_pose
from xfeat_ros.io.calibration import read_calibration
from xfeat_ros.io.trajectory import Trajectory, format_tum_line
from xfeat_ros.io.trajectory_files import read_trajectory
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.parameter_file import format_default_parameter_file, read_parameters

POSES = np.array([compute_walk_pose(index) for index in range(1, 13)])
TUM_TEXT = "\n".join(map(format_tum_line, STAMPS_NS, POSES)) + "\n"
TEXT_VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "comments": lambda text: "# made by hand\n" + text.replace("\n", " # a remark\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n  \n"),
}
TABLE_VARIANTS = {
    "tabs": lambda text: text.replace(" ", "\t"),
    "spaces": lambda text: text.replace(" ", "   "),
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "quotes": lambda text: "\n".join('"' + line.replace(" ", '","') + '"' for line in text.splitlines()),
    "decimal commas": lambda text: text.replace(" ", ";").replace(".", ","),
    "decimal commas and tabs": lambda text: text.replace(" ", "\t").replace(".", ","),
    "title": lambda text: "Run 3\nt,x,y,z,qx,qy,qz,qw\n,,,\n" + text.replace(" ", ","),
    "reversed": lambda text: "\n".join(text.splitlines()[::-1]),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS | TABLE_VARIANTS)
def test_a_trajectory_parses_identically_in_every_text_variant(tmp_path, variant):
    trajectory = read_trajectory(write_file(tmp_path / "t.txt", (TEXT_VARIANTS | TABLE_VARIANTS)[variant](TUM_TEXT)))
    assert trajectory.stamps_ns.tolist() == STAMPS_NS
    assert trajectory.poses == pytest.approx(POSES, abs=1e-8)


@pytest.mark.parametrize(
    "text",
    [
        "1403636584763555584,1,2,3,0.6,0.8,0,0",
        "t qw_is_last qx qy qz qw\n1403636584763555584 1 2 3 0.8 0 0 0.6",
        "#t,x,y,z,q_w,q_x\n5,1,2,3,0.6,0.8,0,0",
        "1403636584763555584.000000 1 2 3 0.8 0 0 0.6",
        "1403636584763555584,1,2,3,0.6,0.8,0,0,9,9,9,",
    ],
)
def test_quaternion_order_follows_the_header_or_else_the_stamp(tmp_path, text):
    assert read_trajectory(write_file(tmp_path / "t", text)).poses[0] == pytest.approx(
        build_pose((1, 2, 3), (106.2602, 0, 0)), abs=1e-5
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("1 0 0 0 0 0 0 1\n2 0 0 0 0 0 1\n", "line 2: 7 values"),
        ("n/a 0 0 0 0 0 0 1\n2 0 0 0 0 0 0 1\n", "line 1: 'n/a'"),
        ("1 0 0 nan 0 0 0 1\n", "holds no pose"),
        ("1 0 0 0 0 0 0 1\n#DIV/0! 0 0 0 0 0 0 1\n", "line 2: '#DIV/0!'"),
        ("#N/A,0,0,0,0,0,0,1\n2,0,0,0,0,0,0,1\n", "line 1: '#N/A'"),
        pytest.param("1 0 0 0 0 0 0 " + "1" * 40_000, "limit of 4,000 characters", id="a long cell"),
        pytest.param("1\n" * 2_000_000, "limit of 1,000,000 lines", id="many rows"),
        pytest.param("1234567\n" * 500_000, "line 1: 1 values", id="rows of one cell"),
        ("1 0 0 0 0 0 0 0\n", "quaternion's length is 0"),
        ("1.40364E+18,0,0,0,1,0,0,0\n", "lost its last digits"),
        ("1 0 0 0 0 1 0 0 0 0 1 0\n", "without stamps"),
        ("1 0 0 0 0 0 0 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_invalid_trajectory_is_rejected_with_the_line_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_trajectory(write_file(tmp_path / "t.txt", text))


@pytest.mark.parametrize(
    ("text", "read"),
    [
        (TUM_TEXT, read_trajectory),
        (ROS_CALIBRATION, read_calibration),
        (format_default_parameter_file(), read_parameters),
    ],
    ids=["trajectory", "calibration", "parameters"],
)
def test_corrupted_files_parse_or_raise_input_error(tmp_path, text, read):
    random = np.random.default_rng(0)
    rejected_count = 200
    for _ in range(200):
        characters = list(text)
        for character_index in random.integers(len(characters), size=3):
            characters[character_index] = random.choice([*'-,;.:"#e9 \n[{', ""])
        with contextlib.suppress(InputError):
            read(write_file(tmp_path / "file", "".join(characters)))
            rejected_count -= 1
    assert 0 < rejected_count < 200


@pytest.mark.parametrize(
    "text",
    [
        "qw,qx,qy,qz,x,y,z,time\n0.6,0.8,0,0,1,2,3,5",
        "frame;Time (ms);pos_x;pos_y;pos_z;vel_x;quat_x;quat_y;quat_z;quat_w\n7;5000;1;2;3;9;0,8;0;0;0,6",
        "sec nanosec tx ty tz qx qy qz qw\n4 999999999 1 2 3 0.8 0 0 0.6",
        "%time,field.header.seq,field.header.stamp,field.header.frame_id,"
        + ",".join(f"field.pose.position.{axis}" for axis in "xyz")
        + "".join(f",field.pose.orientation.{axis}" for axis in "xyzw")
        + "\n6,0,5,world,1,2,3,0.8,0,0,0.6",
    ],
)
def test_header_names_select_the_columns(tmp_path, text):
    trajectory = read_trajectory(write_file(tmp_path / "t", text))
    assert trajectory.stamps_ns[0] == pytest.approx(5 * 10**9, abs=1)
    assert trajectory.poses[0] == pytest.approx(build_pose((1, 2, 3), (106.2602, 0, 0)), abs=1e-5)


@pytest.mark.parametrize("missing_pose_cells", [" NaN" * 7, " nan nan nan 0 0 0 1", ",,,,,,,"])
def test_rows_without_a_pose_are_skipped(tmp_path, missing_pose_cells):
    lines = TUM_TEXT.splitlines()
    lines[3] = lines[3].split()[0] + missing_pose_cells
    trajectory = read_trajectory(write_file(tmp_path / "t", "\n".join(lines)))
    assert trajectory.poses == pytest.approx(np.delete(POSES, 3, axis=0), abs=1e-8)


def test_poses_are_interpolated_but_not_across_gaps_or_past_the_ends():
    stamps = np.array([0, 1, 2, 3, 30]) * 10**8
    trajectory = Trajectory.from_poses(stamps, [build_pose((i, 0, 0), (0, 10 * i, 0)) for i in range(5)])
    poses = trajectory.interpolate(np.array([-0.5, 1.25, 10, 30, 31]) * 10**8)
    assert np.isnan(poses[[0, 2, 4]]).all()
    assert poses[[1, 3]] == pytest.approx(
        np.array([build_pose((1.25, 0, 0), (0, 12.5, 0)), build_pose((4, 0, 0), (0, 40, 0))])
    )


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_a_calibration_parses_identically_in_every_text_variant(tmp_path, variant):
    assert read_calibration(write_file(tmp_path / "c.yaml", TEXT_VARIANTS[variant](ROS_CALIBRATION))).camera == CAMERA


def test_topic_selects_the_camera_and_extrinsics_in_a_kalibr_chain(tmp_path):
    def format_camera_entry(name, focal_px):
        return (
            f"{name}:\n  camera_model: pinhole\n  intrinsics: [{focal_px}, {focal_px}, 255, 256]\n"
            "  resolution: [512, 512]\n"
            f"  distortion_model: equidistant\n  distortion_coeffs: [1e-03, 0, 0, 0]\n  rostopic: /{name}/image_raw\n"
            f"  T_cam_imu: {np.linalg.inv(BODY_FROM_CAMERA).tolist()}\n"
        )

    path = write_file(
        tmp_path / "chain.yaml",
        "%YAML:1.0 # as OpenCV has it\n" + format_camera_entry("cam0", 190) + format_camera_entry("cam1", 195),
    )
    calibration = read_calibration(path, topic="/cam1/image_raw/compressed")
    assert calibration.camera == Camera(512, 512, [195, 0, 255, 0, 195, 256, 0, 0, 1], [0.001], "equidistant")
    assert calibration.body_from_camera == pytest.approx(BODY_FROM_CAMERA)
    assert read_calibration(path).camera.focal_px == 190


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ROS_CALIBRATION.replace("image_width", "breadth"), "has no image_width"),
        (ROS_CALIBRATION.replace("319.5", "319,5"), "K must be"),
        ("cam0: {camera_model: cubemap}", "cubemap is not supported"),
        ("a: [", "not valid YAML"),
        ("focal: 500", "not in a supported calibration format"),
    ],
)
def test_an_invalid_calibration_is_rejected_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_calibration(write_file(tmp_path / "c.yaml", text))


def test_the_shipped_parameter_file_is_the_defaults_with_their_descriptions():
    path = Path(__file__).parents[2] / "config/tracker.yaml"
    assert path.read_text() == format_default_parameter_file()
    assert NodeConfig(**read_parameters(path)) == NodeConfig()


def test_the_nodes_own_section_overrides_the_shared_one(tmp_path):
    text = (
        "robot:\n  xfeat:\n    ros__parameters: {threads: 1, rectified: true}\n"
        "/**:\n  ros__parameters: {threads: 3, max_keypoints: 500, use_sim_time: true, wheel_radius: 2}\n"
        "other:\n  ros__parameters: {threads: 9}\n"
    )
    assert NodeConfig(**read_parameters(write_file(tmp_path / "p.yaml", text))) == NodeConfig(
        threads=1, max_keypoints=500, rectified="true"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [("max_keypoints: 500", "needs ros__parameters"), ("xfeat: {ros__parameters: {max_keypoint: 5}}", "did you mean")],
)
def test_a_parameter_file_without_effect_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_parameters(write_file(tmp_path / "p.yaml", text))
