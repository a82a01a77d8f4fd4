"""Odometry between frames and while images are missing."""

import clips
import numpy as np
import pytest
import robot
from nav_msgs.msg import Odometry
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image, Imu

from xfeat_ros.io.messages import build_header_fields, build_pose_matrix, read_stamp_ns
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.ros.odometry import OdometrySchedule

MS = 1_000_000
FRAME_COUNT = 50  # before the gap; the mono camera has its scale by then
GAP_NS = 3000 * MS
STEP_NS = 10 * MS


def list_sensor_messages(frame_count):
    """Return (stamp_ns, topic, message) of the IMU and of wheel odometry for the camera's frame, sorted by stamp."""
    messages = []
    for stamp_ns, reading in zip(*robot.simulate_imu(robot.compute_oscillating_pose, frame_count), strict=True):
        rate, acceleration = (dict(zip("xyz", vector, strict=True)) for vector in reading.reshape(2, 3).tolist())
        header = build_header_fields(int(stamp_ns), "imu")
        fields = {"header": header, "angular_velocity": rate, "linear_acceleration": acceleration}
        messages.append((stamp_ns, "imu", fill_message(Imu(), fields)))
    wheel_samples = robot.simulate_wheel_odometry(robot.compute_oscillating_pose, frame_count)
    for stamp_ns, pose in zip(*wheel_samples, strict=True):
        fields = robot.build_odometry_fields(int(stamp_ns), "optical", pose)
        messages.append((stamp_ns, "wheels", fill_message(Odometry(), fields)))
    return sorted(messages, key=lambda message: message[0])


@pytest.mark.parametrize(("rate_hz", "period_ns"), [(100, STEP_NS), (0, robot.PERIOD_NS)])
def test_odometry_follows_the_motion_for_3_s_without_images(rig, start, robot_messages, tmp_path, rate_hz, period_ns):
    """Simulated time advances only as the node answers, so that the result does not depend on the host's speed."""
    parameters = {"imu_topic": "imu", "wheel_odom_topic": "wheels", "base_frame": "''", "odom_rate_hz": rate_hz}
    parameters["imu_calibration"] = clips.write_file(tmp_path / "chain.yaml", robot.format_kalibr_camchain())
    parameters["use_sim_time"] = "true"
    odometry = rig.collect_messages(Odometry, "xfeat/odom")
    start(*(word for name, value in parameters.items() for word in ("-p", f"{name}:={value}")))
    publishers = {"imu": rig.create_publisher(Imu, "imu", 1000), "wheels": rig.create_publisher(Odometry, "wheels", 99)}
    clock_publisher = rig.create_publisher(Clock, "/clock", 1)
    image_publisher = rig.create_publisher(Image, "camera/image_raw", 10)
    info_publisher = rig.create_publisher(CameraInfo, "camera/camera_info", 10)
    rig.wait_for_node(*publishers.values(), image_publisher, info_publisher)
    info_publisher.publish(fill_message(CameraInfo(), next(m[3] for m in robot_messages if m[0].endswith("info"))))
    rig.synchronise_with_node()
    sensor_messages = list_sensor_messages(FRAME_COUNT + GAP_NS // robot.PERIOD_NS + 2)

    def advance_time(stamp_ns):
        while sensor_messages[0][0] <= stamp_ns:
            _, topic, message = sensor_messages.pop(0)
            publishers[topic].publish(message)
        clock_publisher.publish(Clock(clock=Time(nanoseconds=stamp_ns).to_msg()))

    def wait_for_odometry_after(stamp_ns):
        rig.wait_until(lambda: odometry and read_stamp_ns(odometry[-1].header.stamp) > stamp_ns)

    images = [fields for topic, *_, fields in robot_messages if topic == "/camera/image_raw"]
    for stamp_ns, fields in zip(robot.make_frame_stamps(FRAME_COUNT), images, strict=False):
        advance_time(stamp_ns)
        image_publisher.publish(fill_message(Image(), fields))
        rig.wait_for_matches(stamp_ns)
    gap_start_ns = stamp_ns
    rig.synchronise_with_node()  # The node reads its clock after it has published Matches, to measure the latency.
    for stamp_ns in range(gap_start_ns + 2 * period_ns, gap_start_ns + GAP_NS + 1, period_ns):
        advance_time(stamp_ns)
        wait_for_odometry_after(stamp_ns - period_ns)

    stamps_ns = np.array([read_stamp_ns(message.header.stamp) for message in odometry])
    assert (np.diff(stamps_ns) > 0).all()
    is_in_gap = stamps_ns >= gap_start_ns - robot.PERIOD_NS
    assert is_in_gap.sum() == pytest.approx(GAP_NS / period_ns, rel=0.1)
    poses = [build_pose_matrix(message.pose.pose.position, message.pose.pose.orientation) for message in odometry]
    truths = [robot.compute_oscillating_pose(robot.to_elapsed_s(stamp_ns)) for stamp_ns in stamps_ns]
    steps_m, true_steps_m = (
        np.linalg.norm(np.diff(np.array(path)[is_in_gap, :3, 3], axis=0), axis=1) for path in (poses, truths)
    )
    assert (steps_m < true_steps_m + 0.01).all()
    assert steps_m.sum() == pytest.approx(true_steps_m.sum(), rel=0.1)


def run_schedule(rate_hz, events):
    """Return the published stamps in ms. An event is a timer's present time, or a frame's (stamp, present time)."""
    schedule = OdometrySchedule()
    schedule.rate_hz = rate_hz
    published_ms = []
    for event in events:
        if isinstance(event, tuple):
            schedule.record_frame(event[0] * MS, event[1] * MS)
            published_ms += [event[0]] * schedule.accept_frame(event[0] * MS)
        elif (stamp_ns := schedule.select_prediction_stamp(event * MS)) is not None:
            schedule.record_prediction(stamp_ns)
            published_ms.append(stamp_ns // MS)
    return published_ms


def list_frames(*stamps_ms):
    return [(stamp_ms, stamp_ms + 80) for stamp_ms in stamps_ms]


@pytest.mark.parametrize(
    ("rate_hz", "events", "expected_ms"),
    [
        pytest.param(100, [(0, 80), 90, 100, (50, 105), 110, 110, 120], [0, 90, 100, 110, 120], id="older frame"),
        pytest.param(100, [10, *list_frames(0, 50, 100)], [10, 50, 100], id="samples stop"),
        pytest.param(100, [5000, 5010, 20, 30], [5000, 5010, 20, 30], id="clock jumps back"),
        pytest.param(100, range(100, 140, 2), [100, 102, 110, 120, 130], id="slow simulated time"),
        pytest.param(0, [*list_frames(0, 50), 180, 230, 280, *list_frames(250)], [0, 50, 150, 200, 250], id="gap"),
        pytest.param(0, list_frames(5000, 5050, 5050, 5100, 0, 5200), [5000, 5050, 5100, 5200], id="repeated and zero"),
        pytest.param(0, list_frames(0, 50, 9000, 150, 200, 250), [0, 50, 9000, 200, 250], id="future frame"),
        pytest.param(0, list_frames(400, 450, 500, 0, 50, 100), [400, 450, 500, 50, 100], id="bag loops"),
        pytest.param(0, list_frames(0, 0, 0, 0, 0), [0, 0, 0, 0], id="constant stamps"),
    ],
)
def test_stamps_rise_until_the_clock_restarts(rate_hz, events, expected_ms):
    assert run_schedule(rate_hz, events) == expected_ms
