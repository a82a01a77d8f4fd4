"""One stereo rig, in the calibration format that each tool saves or prints."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from clips import BODY_FROM_CAMERA, write_file

from xfeat_ros import Camera, InputError
from xfeat_ros.evaluation.scene import build_pose
from xfeat_ros.io.calibration import read_calibration, read_imu_calibration, read_stereo_calibration
from xfeat_ros.io.camera_info import build_stereo_info_fields

K = np.array([[460.5, 0, 367.25], [0, 457, 248], [0, 0, 1]])
D = [-0.28, 0.07, 2e-4, 1e-5]
LEFT = Camera(752, 480, K, D)
RIGHT = Camera(752, 480, K * [[1.01], [1.01], [1]], [-0.27, 0.06])
FISHEYE = replace(LEFT, D=D, model="equidistant")
PINHOLE = Camera(752, 480, K)
RIGHT_FROM_LEFT = build_pose((-0.11, 0.001, 0), (0.5, 1, 0.2))
RIG = replace(LEFT, right=RIGHT, right_from_left=RIGHT_FROM_LEFT)
SIZE = {"image_width": 752, "image_height": 480}


def format_opencv_storage(entries, suffix=".yml"):
    storage = cv2.FileStorage(suffix, cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    for key, value in entries.items():
        storage.write(key, np.array(value) if isinstance(value, list) else value)
    return storage.releaseAndGetString()


def format_opencv_matrix(values):
    return f"!!opencv-matrix\n  rows: 4\n  cols: 4\n  dt: d\n  data:{np.ravel(values).tolist()}"


def format_orbslam_settings(camera_type, cameras, coefficient_names="k1 k2 p1 p2", **extra_entries):
    lines = ["%YAML:1.0", f'Camera.type: "{camera_type}"', "Camera.width: 752", "Camera.height: 480"]
    for prefix, camera in cameras.items():
        numbers = *camera.K[[0, 1, 0, 1], [0, 1, 2, 2]], *camera.D
        lines += [
            f"{prefix}.{key}: {value}"
            for key, value in zip(f"fx fy cx cy {coefficient_names}".split(), numbers, strict=False)
        ]
    return "\n".join([*lines, *(f"{key.replace('__', '.')}: {value}" for key, value in extra_entries.items())])


def format_vins_config(model_type, projection_keys, coefficients, camera=LEFT):
    projection = dict(zip(projection_keys.split(), camera.K[[0, 1, 0, 1], [0, 1, 2, 2]].tolist(), strict=True))
    return "%YAML:1.0\n---\n" + yaml.safe_dump(
        SIZE | {"model_type": model_type, "projection_parameters": projection} | coefficients
    )


def format_vins_pinhole(camera):
    distortion = dict(zip(("k1", "k2", "p1", "p2"), camera.D.tolist(), strict=False))
    return format_vins_config("PINHOLE", "fx fy cx cy", {"distortion_parameters": distortion}, camera)


def format_kalibr_chain(model, lens_parameters, distortion=()):
    entry = {"camera_model": model, "intrinsics": [*lens_parameters, 460.5, 457, 367.25, 248], "resolution": [752, 480]}
    entry |= {"distortion_model": "radtan" if distortion else "none", "distortion_coeffs": list(distortion)}
    return yaml.safe_dump({"cam0": entry})


def format_topic_echo(fields, use_upper_case=False):
    fields = {
        name.upper() if use_upper_case and len(name) == 1 else name: np.array(value).tolist()
        for name, value in fields.items()
    }
    text = "header:\n  frame_id: cam\n" + yaml.safe_dump(
        fields | {"binning_x": 0, "binning_y": 0}, default_flow_style=None
    )
    return f"$ ros2 topic echo /camera_info\n{text}---\n{text}---\n"


def format_ros2_echo(fields, nanosec):
    """Return one message in the field order and block style of `ros2 topic echo`."""
    header = {"stamp": {"sec": 17, "nanosec": nanosec}, "frame_id": "cam"}
    names = "height", "width", "distortion_model", "d", "k", "r", "p"
    message = {"header": header} | {name: np.array(fields[name]).tolist() for name in names}
    roi = {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False}
    return yaml.safe_dump(message | {"binning_x": 0, "binning_y": 0, "roi": roi}, sort_keys=False) + "---\n"


def format_ost_file(fields):
    blocks = {"camera matrix": "k", "distortion": "d", "rectification": "r", "projection": "p"}
    text = "# oST version 5.0 parameters\n\n[image]\n\nwidth\n752\n\nheight\n480\n\n[narrow_stereo]\n\n"
    return text + "".join(f"{name}\n{' '.join(map(str, fields[key]))}\n\n" for name, key in blocks.items())


INFOS = build_stereo_info_fields(RIG)
OPENCV_TUTORIAL_ENTRIES = SIZE | {"camera_matrix": K, "distortion_coefficients": D}
ECHO_MESSAGES = [format_ros2_echo(INFOS[0], nanosec) for nanosec in range(3)]
LOST_MESSAGE_NOTICE = "A message was lost!!!\n\ttotal count change:1\n\ttotal count: 1---\n"
MONOCULAR_FILES = {
    "ros2 topic echo --once": (ECHO_MESSAGES[0], LEFT),
    "ros2 topic echo with notices": (
        "WARNING: topic [/camera_info] does not appear to be published yet\n"
        + LOST_MESSAGE_NOTICE.join(ECHO_MESSAGES)
        + "^C",
        LEFT,
    ),
    "ros2 topic echo, truncated at both ends": ("".join(ECHO_MESSAGES)[70:-150], LEFT),
    "ros2 topic echo --field k": (f"{K.ravel().tolist()}\n---\n" * 2, PINHOLE),
    "ost.txt of a fisheye": (format_ost_file(INFOS[0] | {"d": D}), FISHEYE),
    "OpenCV omnidir": (
        format_opencv_storage(OPENCV_TUTORIAL_ENTRIES | {"xi": 1.5}),
        Camera(752, 480, K, [1.5, *D], "omni"),
    ),
    "OpenCV with a model name": (format_opencv_storage(OPENCV_TUTORIAL_ENTRIES | {"camera_model": "fisheye"}), FISHEYE),
    "ORB-SLAM without spaces": (
        format_orbslam_settings("PinHole", {"Camera": LEFT}).replace(": ", ":") + "\nViewer.PointSize:2",
        LEFT,
    ),
    "ORB-SLAM3 without distortion": (format_orbslam_settings("PinHole", {"Camera1": PINHOLE}, ""), PINHOLE),
    "ORB-SLAM3 with a repeated key": (format_orbslam_settings("PinHole", {"Camera1": LEFT}, Camera__width=752), LEFT),
    "OpenCV": (format_opencv_storage(OPENCV_TUTORIAL_ENTRIES | {"fisheye_model": 0}), LEFT),
    "OpenCV fisheye": (format_opencv_storage(OPENCV_TUTORIAL_ENTRIES | {"fisheye_model": 1}), FISHEYE),
    "OpenCV XML": (format_opencv_storage(OPENCV_TUTORIAL_ENTRIES | {"fisheye_model": 1}, ".xml"), FISHEYE),
    "OpenCV JSON": (format_opencv_storage(OPENCV_TUTORIAL_ENTRIES, ".json"), LEFT),
    "OpenCV without a size": (format_opencv_storage({"cameraMatrix": K, "dist_coeffs": D}), LEFT),
    "ORB-SLAM2": (format_orbslam_settings("PinHole", {"Camera": LEFT}), LEFT),
    "ORB-SLAM3 fisheye": (format_orbslam_settings("KannalaBrandt8", {"Camera1": FISHEYE}, "k1 k2 k3 k4"), FISHEYE),
    "Kalibr omni": (format_kalibr_chain("omni", [1.5], D), Camera(752, 480, K, [1.5, *D], "omni")),
    "Kalibr double sphere": (format_kalibr_chain("ds", [-0.2, 0.6]), Camera(752, 480, K, [-0.2, 0.6], "double_sphere")),
    "Kalibr eucm": (format_kalibr_chain("eucm", [0.6, 1.1]), Camera(752, 480, K, [0.6, 1.1], "eucm")),
    "VINS": (format_vins_pinhole(LEFT), LEFT),
    "VINS fisheye": (
        format_vins_config(
            "KANNALA_BRANDT",
            "mu mv u0 v0",
            {"distortion_parameters": dict(zip(("k2", "k3", "k4", "k5"), D, strict=True))},
        ),
        FISHEYE,
    ),
    "VINS Mei": (
        format_vins_config(
            "MEI",
            "gamma1 gamma2 u0 v0",
            {"mirror_parameters": {"xi": 2}, "distortion_parameters": {"k1": 0.1, "k2": 0, "p1": 0, "p2": 0}},
        ),
        Camera(752, 480, K, [2, 0.1], "omni"),
    ),
    "ros2 topic echo": (format_topic_echo(INFOS[0]), LEFT),
    "rostopic echo": (format_topic_echo(INFOS[0], use_upper_case=True), LEFT),
    "ost.txt": (format_ost_file(INFOS[0]), LEFT),
    "matrix": ("460.5 0 367.25\n0 457 248\n0 0 1\n", PINHOLE),
    "matrix with commas": ("# K\r\n460.5,0,367.25\r\n0,457,248\r\n0,0,1", PINHOLE),
    "matrix with decimal commas": ("460,5;0;367,25\n0;457;248\n0;0;1", PINHOLE),
    "matrix by NumPy": (f"K = {K!r}", PINHOLE),
}
STEREO_FILES = {
    "OpenCV": format_opencv_storage(
        {
            "M1": K,
            "D1": D,
            "M2": RIGHT.K,
            "D2": RIGHT.D[:5],
            "R": RIGHT_FROM_LEFT[:3, :3],
            "T": RIGHT_FROM_LEFT[:3, 3].copy(),
        }
    ),
    "ORB-SLAM3": format_orbslam_settings(
        "PinHole",
        {"Camera1": LEFT, "Camera2": RIGHT},
        Stereo__T_c1_c2=format_opencv_matrix(np.linalg.inv(RIGHT_FROM_LEFT)),
    ),
    "ORB-SLAM2": format_orbslam_settings(
        "PinHole",
        {"Camera": PINHOLE},
        **{
            f"{side}__{key.upper() if len(key) == 1 else key}": format_opencv_matrix(value) if len(key) == 1 else value
            for side, info in zip(("LEFT", "RIGHT"), INFOS, strict=True)
            for key, value in info.items()
        },
    ),
    "VINS-Fusion": "cam0_calib: left.yaml\ncam1_calib: right.yaml\n"
    f"body_T_cam0: {format_opencv_matrix(BODY_FROM_CAMERA)}\n"
    f"body_T_cam1: {format_opencv_matrix(BODY_FROM_CAMERA @ np.linalg.inv(RIGHT_FROM_LEFT))}",
    "ost.txt": format_ost_file(INFOS[0]) + format_ost_file(INFOS[1]),
}


@pytest.mark.parametrize("name", MONOCULAR_FILES)
def test_every_monocular_format_parses_to_the_expected_camera(tmp_path, name):
    text, expected = MONOCULAR_FILES[name]
    assert read_calibration(write_file(tmp_path / "file", text), image_size=lambda: (752, 480)).camera == expected


@pytest.mark.parametrize("name", STEREO_FILES)
def test_every_stereo_format_parses_to_the_expected_rig(tmp_path, name):
    write_file(tmp_path / "left.yaml", format_vins_pinhole(LEFT))
    write_file(tmp_path / "right.yaml", format_vins_pinhole(RIGHT))
    rig = read_stereo_calibration(
        write_file(tmp_path / "file", STEREO_FILES[name]), None, image_size=lambda: (752, 480)
    )
    assert (rig.monocular, rig.right) == (LEFT, RIGHT)
    assert rig.right_from_left == pytest.approx(RIGHT_FROM_LEFT, abs=1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_echo_output_truncated_anywhere_after_its_first_message_is_parsed(tmp_path, seed):
    text = "".join(ECHO_MESSAGES)
    end = np.random.default_rng(seed).integers(len(ECHO_MESSAGES[0]), len(text))
    assert read_calibration(write_file(tmp_path / "file", text[:end])).camera == LEFT


def test_orbslam_legacy_tbc_refers_to_the_raw_camera(tmp_path):
    path = write_file(tmp_path / "file", f"{STEREO_FILES['ORB-SLAM2']}\nTbc: {format_opencv_matrix(BODY_FROM_CAMERA)}")
    assert read_calibration(path).body_from_camera == pytest.approx(BODY_FROM_CAMERA)
    body_from_rectified = read_calibration(path, rectified=True).body_from_camera
    assert body_from_rectified[:3, :3] @ INFOS[0]["r"].reshape(3, 3) == pytest.approx(BODY_FROM_CAMERA[:3, :3])
    assert body_from_rectified[:3, 3] == pytest.approx(BODY_FROM_CAMERA[:3, 3])


def test_orbslam_baselines_that_differ_are_rejected(tmp_path):
    text = format_orbslam_settings("Rectified", {"Camera1": PINHOLE}, Camera__bf=46.05, Stereo__b=0.2)
    with pytest.raises(InputError, match=r"Stereo\.b is 0\.2 m.*is 0\.1 m"):
        read_stereo_calibration(write_file(tmp_path / "file", text), None)


def test_rectified_images_use_the_projections_of_an_opencv_stereo_file(tmp_path):
    projections = format_opencv_storage(
        {f"P{index + 1}": info["p"].reshape(3, 4) * [[1.1], [1.1], [1]] for index, info in enumerate(INFOS)}
    )
    path = write_file(tmp_path / "file", STEREO_FILES["OpenCV"] + projections.partition("---\n")[2])
    rig = read_stereo_calibration(path, None, rectified=True, image_size=lambda: (752, 480))
    assert rig.monocular == rig.right == Camera(752, 480, K * [[1.1], [1.1], [1]])
    assert rig.right_from_left == pytest.approx(build_pose((-np.linalg.norm(RIGHT_FROM_LEFT[:3, 3]), 0, 0)))


FRONT_FROM_IMU = np.linalg.inv(BODY_FROM_CAMERA)
REAR_FROM_FRONT = build_pose((0, 0, -0.4), (0, 180, 0))


def write_chain(path, **second_camera):
    lens = yaml.safe_load(format_kalibr_chain("pinhole", []))["cam0"]
    first_camera = {"rostopic": "/front/image_raw", "T_cam_imu": FRONT_FROM_IMU, "timeshift_cam_imu": -0.125}
    chain = {
        name: lens | {key: np.array(value).tolist() for key, value in entries.items()}
        for name, entries in (("cam0", first_camera), ("cam1", {"rostopic": "/rear/image_raw"} | second_camera))
    }
    return write_file(path, yaml.safe_dump(chain))


@pytest.mark.parametrize("topic", ["/rear/image_raw", "rear/image_raw/compressed", "/robot/rear/image_rect_color"])
def test_topic_selects_the_imu_calibration_in_a_kalibr_chain(tmp_path, topic):
    expected = REAR_FROM_FRONT @ FRONT_FROM_IMU
    direct = read_imu_calibration(write_chain(tmp_path / "a", T_cam_imu=expected, timeshift_cam_imu=0.25), topic)
    chained = read_imu_calibration(write_chain(tmp_path / "b", T_cn_cnm1=REAR_FROM_FRONT), topic)
    assert direct.camera_from_imu == pytest.approx(expected)
    assert chained.camera_from_imu == pytest.approx(expected)
    assert (direct.time_offset_ns, chained.time_offset_ns) == (-250_000_000, 125_000_000)


def test_an_unknown_topic_selects_cam0_only_of_a_stereo_pair(tmp_path):
    stereo = read_imu_calibration(write_chain(tmp_path / "a", T_cn_cnm1=RIGHT_FROM_LEFT), "/other/image_raw")
    assert stereo.camera_from_imu == pytest.approx(FRONT_FROM_IMU)
    with pytest.raises(InputError, match=r"/other/image_raw selects none of cam0 \(/front/image_raw\), cam1"):
        read_imu_calibration(write_chain(tmp_path / "b", T_cn_cnm1=REAR_FROM_FRONT), "/other/image_raw")


@pytest.mark.parametrize("key", ["T_cn_cnm1", "T_imu_cam"])
def test_contradictory_transforms_of_a_chain_are_rejected(tmp_path, key):
    path = write_chain(tmp_path / "file", T_cam_imu=FRONT_FROM_IMU, **{key: REAR_FROM_FRONT})
    with pytest.raises(InputError, match=f"{key}.*contradict"):
        read_imu_calibration(path, "/rear/image_raw")


def test_vins_fusion_keys_select_the_camera_and_qualify_its_extrinsics(tmp_path):
    write_file(tmp_path / "left.yaml", format_vins_pinhole(LEFT))
    write_file(tmp_path / "right.yaml", format_vins_pinhole(RIGHT))

    def write_config(lines):
        return write_file(tmp_path / "config.yaml", f"{STEREO_FILES['VINS-Fusion']}\n{lines}")

    path = write_config('image0_topic: "/a"\nimage1_topic: "/b"\ntd: 0.01')
    assert read_calibration(path, topic="/b").camera == RIGHT
    assert read_imu_calibration(path).time_offset_ns == -10_000_000
    for line in ("imu: 0", "estimate_extrinsic: 2"):
        with pytest.raises(InputError, match="has no usable camera-IMU extrinsics"):
            read_imu_calibration(write_config(line))
    with pytest.raises(InputError, match="one camera"):
        read_stereo_calibration(write_config("num_of_cam: 1"), None)


def test_orbslam_baseline_defines_a_stereo_rig_unless_the_file_has_a_depth_factor(tmp_path):
    text = format_orbslam_settings("PinHole", {"Camera": PINHOLE}, Camera__bf=46.05)
    assert read_stereo_calibration(write_file(tmp_path / "a", text), None).right_from_left == pytest.approx(
        build_pose((-0.1, 0, 0))
    )
    with pytest.raises(InputError, match="one camera"):
        read_stereo_calibration(write_file(tmp_path / "b", text + "\nDepthMapFactor: 5000"), None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("921 0 734.5\n0 914 496\n0 0 1", "far from the centre"),
        (format_opencv_storage(SIZE | {"camera_matrix": K, "radial_coeffs": D}), "not a known distortion key"),
        (format_vins_config("SCARAMUZZA", "a b c d", {}), "SCARAMUZZA is not one of"),
        (format_kalibr_chain("omni", [-1]), "xi is -1"),
        ("<opencv_storage><a>", "not valid XML"),
        (ECHO_MESSAGES[0] + format_ros2_echo(INFOS[1], 0), "different calibrations"),
        (format_orbslam_settings("PinHole", {"Camera": LEFT}, Camera__fx=400), "Camera.fx on line 5 is repeated"),
        (format_orbslam_settings("PinHole", {"Camera": LEFT}, "k1 k2"), "has no Camera.p1"),
        (format_orbslam_settings("PinHole", {"Camera": LEFT}, Camera__k4=0.1), "Camera.k4 is set"),
        (
            format_orbslam_settings("PinHole", {"Camera": LEFT}, DepthMapFactor=1000, RGBD__DepthMapFactor=5000),
            "different depth",
        ),
        (format_orbslam_settings("PinHole", {"Camera": LEFT}, DepthMapFactor=-1), "DepthMapFactor must be a positive"),
        (
            format_opencv_storage(OPENCV_TUTORIAL_ENTRIES | {"fisheye_model": 1, "distortion_model": "plumb_bob"}),
            "marked as a fisheye",
        ),
        (format_opencv_storage(SIZE | {"camera_matrix": K, "k1": -0.2}), "k1 is not a known distortion key"),
    ],
)
def test_ambiguous_or_invalid_calibration_is_rejected_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_calibration(write_file(tmp_path / "file", text), image_size=lambda: (752, 480))


@pytest.mark.parametrize("name", MONOCULAR_FILES)
def test_corrupted_calibration_parses_or_raises_input_error(tmp_path, name):
    random = np.random.default_rng(0)
    rejected_count = 0
    for _ in range(25):
        characters = list(MONOCULAR_FILES[name][0])
        for index in random.integers(len(characters), size=3):
            characters[index] = random.choice([*'-,;.:"#e9 \n[{', ""])
        try:
            read_calibration(write_file(tmp_path / "file", "".join(characters)), image_size=lambda: (752, 480))
        except InputError:
            rejected_count += 1
    assert rejected_count
