"""Write a rendered clip as a TUM, KITTI or EuRoC dataset, or as a ROS 2 bag."""

import cv2
import numpy as np
import yaml
from rosbags.rosbag2 import Writer
from scipy.spatial.transform import Rotation

from xfeat_ros.evaluation.scene import CAMERA, build_pose
from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.writer import STORAGE_PLUGINS
from xfeat_ros.io.camera_info import build_info_fields
from xfeat_ros.io.messages import build_header_fields, build_pose_fields
from xfeat_ros.io.trajectory import format_seconds, format_tum_line

STAMPS_NS = [1_403_636_584_763_555_584 + index * 100_000_000 for index in range(12)]
BODY_FROM_CAMERA = build_pose((0.1, -0.05, 0.3), (-69.28, 69.28, -69.28))
ROS_CALIBRATION = """\
image_width: 640
image_height: 480
camera_matrix: {rows: 3, cols: 3, data: [500, 0, 319.5, 0, 500, 239.5, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [0, 0, 0, 0, 0]}
"""


def encode_jpeg(image):
    return cv2.imencode(".jpg", image)[1].ravel()


def make_interleaved_stamps_ms(seed):
    """Return (image stamps, depth stamps) at 30 Hz and half a period apart, with the jitter of TUM's Kinect."""
    stamps = 1000 + np.cumsum(np.resize([32, 36, 32], 61))
    depth_stamps = (stamps[:-1] + stamps[1:]) // 2 + np.random.default_rng(seed).integers(-2, 3, 60)
    return stamps[1:-1], depth_stamps


def write_file(path, content):
    """Write `content` (str or bytes) to `path`, creating its parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_tum_dataset(directory, images, poses):
    """Write a TUM sequence with ground truth and a `camera.yaml`, and return `directory`."""
    for index, image in enumerate(images):
        write_file(directory / f"rgb/{index}.jpg", encode_jpeg(image))
    write_file(
        directory / "rgb.txt",
        "# images\n" + "".join(f"{format_seconds(STAMPS_NS[i])} rgb/{i}.jpg\n" for i in range(len(images))),
    )
    write_file(directory / "groundtruth.txt", "\n".join(map(format_tum_line, STAMPS_NS, poses)))
    write_file(directory / "camera.yaml", ROS_CALIBRATION)
    return directory


def write_kitti_dataset(directory, images, poses):
    """Write KITTI odometry sequence 04 with ground truth, and return the sequence's directory."""
    sequence_directory = directory / "sequences/04"
    for index, image in enumerate(images):
        write_file(sequence_directory / f"image_0/{index:06d}.jpg", encode_jpeg(image))
    write_file(sequence_directory / "times.txt", "".join(f"{index / 10:e}\n" for index in range(len(images))))
    write_file(sequence_directory / "calib.txt", "P0: 500 0 319.5 0 0 500 239.5 0 0 0 1 0\n")
    write_file(directory / "poses/04.txt", "\n".join(" ".join(map(str, pose[:3].ravel())) for pose in poses))
    return sequence_directory


def write_euroc_dataset(directory, images, poses):
    """Write a EuRoC sequence whose ground truth is in the body frame, and return `directory`."""
    for stamp, image in zip(STAMPS_NS, images, strict=False):
        write_file(directory / f"mav0/cam0/data/{stamp}.jpg", encode_jpeg(image))
    write_file(
        directory / "mav0/cam0/data.csv",
        "#timestamp [ns],filename\n" + "".join(f"{stamp},{stamp}.jpg\r\n" for stamp in STAMPS_NS[: len(images)]),
    )
    sensor = {
        "T_BS": {"data": BODY_FROM_CAMERA.ravel().tolist()},
        "resolution": [640, 480],
        "intrinsics": [500, 500, 319.5, 239.5],
    }
    sensor |= {"distortion_model": "radial-tangential", "distortion_coefficients": [0, 0, 0, 0]}
    write_file(directory / "mav0/cam0/sensor.yaml", yaml.safe_dump(sensor))
    rows = [
        [stamp, *world_from_body[:3, 3], *np.roll(Rotation.from_matrix(world_from_body[:3, :3]).as_quat(), 1), *[0] * 9]
        for stamp, world_from_body in zip(STAMPS_NS, poses @ np.linalg.inv(BODY_FROM_CAMERA), strict=False)
    ]
    write_file(
        directory / "mav0/state_groundtruth_estimate0/data.csv", "\n".join(",".join(map(str, row)) for row in rows)
    )
    return directory


def add_depth_images(directory, depths):
    """Add `depths` (metres) to a TUM sequence, stamped 5 ms after the images as in the real sequences."""
    for index, depth in enumerate(depths):
        write_file(
            directory / f"depth/{index}.png", cv2.imencode(".png", np.rint(5000 * depth).astype(np.uint16))[1].ravel()
        )
    write_file(
        directory / "depth.txt",
        "".join(f"{format_seconds(STAMPS_NS[i] + 9**7)} depth/{i}.png\n" for i in range(len(depths))),
    )
    return directory


def add_right_images(directory, images, baseline):
    """Add a right camera, `baseline` metres from the left one, to a KITTI or EuRoC sequence."""
    if (directory / "calib.txt").exists():
        for index, image in enumerate(images):
            write_file(directory / f"image_1/{index:06d}.jpg", encode_jpeg(image))
        with (directory / "calib.txt").open("a") as file:
            print(f"P1: 500 0 319.5 {-500 * baseline} 0 500 239.5 0 0 0 1 0", file=file)
        return directory
    left_directory, right_directory = directory / "mav0/cam0", directory / "mav0/cam1"
    for stamp, image in zip(STAMPS_NS, images, strict=False):
        write_file(right_directory / f"data/{stamp}.jpg", encode_jpeg(image))
    write_file(right_directory / "data.csv", (left_directory / "data.csv").read_text())
    extrinsics = {"T_BS": {"data": (BODY_FROM_CAMERA @ build_pose((baseline, 0, 0))).ravel().tolist()}}
    write_file(
        right_directory / "sensor.yaml",
        yaml.safe_dump(yaml.safe_load((left_directory / "sensor.yaml").read_text()) | extrinsics),
    )
    return directory


def generate_camera_messages(images, prefix="/cam", first=0, info=None):
    """Yield a JPEG image and a `CameraInfo` per image for `write_bag`, stamped from `STAMPS_NS[first]`."""
    for stamp, image in zip(STAMPS_NS[first:], images, strict=False):
        header = {"header": build_header_fields(stamp, "optical")}
        yield (
            f"{prefix}/image_raw/compressed",
            types.COMPRESSED_IMAGE,
            stamp,
            header | {"format": "jpeg", "data": encode_jpeg(image)},
        )
        yield f"{prefix}/camera_info", types.CAMERA_INFO, stamp + 1, header | (info or build_info_fields(CAMERA))


def make_transform_message(topic, stamp_ns, parent_frame, child_frame, parent_from_child):
    """Return a TF message with one transform, as an entry for `write_bag`."""
    position, orientation = build_pose_fields(parent_from_child).values()
    fields = {
        "header": build_header_fields(stamp_ns, parent_frame),
        "child_frame_id": child_frame,
        "transform": {"translation": position, "rotation": orientation},
    }
    return (
        topic,
        types.TRANSFORMS[0],
        stamp_ns,
        {"transforms": [types.build_message("geometry_msgs/msg/TransformStamped", fields)]},
    )


def write_bag(path, messages, storage="mcap", compression=None):
    """Write `messages`, (topic, message_type, time_ns, fields) tuples, in time order to a bag, and return `path`."""
    writer = Writer(path, version=9, storage_plugin=STORAGE_PLUGINS[storage])
    typestore = types.get_ros2_typestore()
    connections = {}
    if compression:
        writer.set_compression(*compression)
    with writer:
        for topic, message_type, time_ns, fields in sorted(messages, key=lambda message: message[2]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=typestore)
            serialised = typestore.serialize_cdr(types.build_message(message_type, fields), message_type)
            writer.write(connections[topic], time_ns, serialised)
    return path
