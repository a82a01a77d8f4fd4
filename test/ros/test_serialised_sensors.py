"""The parsers of serialised sensor messages, against the middleware's serialisation."""

import numpy as np
import pytest
from nav_msgs.msg import Odometry
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Imu

from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.ros.serialised_sensors import parse_imu, parse_odometry


def name_values(values):
    return dict(zip("xyzw", values, strict=False))


@pytest.mark.parametrize("seed", range(16))
def test_the_fields_are_read_for_frame_ids_of_any_length(seed):
    rng = np.random.default_rng(seed)
    stamp_ns = int(rng.integers(-(2**31) * 10**9, 2**31 * 10**9))
    header = build_header_fields(stamp_ns, "f" * seed)
    first, second, quaternion, *covariances = (tuple(rng.normal(size=size).tolist()) for size in (3, 3, 4, 9, 9))
    imu_fields = {
        "header": header,
        "angular_velocity": name_values(first),
        "angular_velocity_covariance": np.array(covariances[0]),
        "linear_acceleration": name_values(second),
        "linear_acceleration_covariance": np.array(covariances[1]),
    }
    expected = stamp_ns, header["frame_id"], (first, covariances[0], second, covariances[1])
    assert parse_imu(serialize_message(fill_message(Imu(), imu_fields))) == expected
    child_frame_id = "é" + "c" * rng.integers(8)
    pose = {"position": name_values(first), "orientation": name_values(quaternion)}
    odometry = fill_message(Odometry(), {"header": header, "child_frame_id": child_frame_id, "pose": {"pose": pose}})
    assert parse_odometry(serialize_message(odometry)) == (stamp_ns, child_frame_id, (first, quaternion))
