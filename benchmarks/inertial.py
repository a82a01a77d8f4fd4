"""Measures the accuracy on a clip without and with its IMU, and the node's CPU load from a high-rate IMU."""

import time
from pathlib import Path

import numpy as np

from xfeat_ros import Imu, Tracker, TrackerConfig
from xfeat_ros.evaluation import paths
from xfeat_ros.evaluation.replay import AuxiliarySensorFeed
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions, RecordedAuxiliarySensors

IMU_RATE_HZ = 400
IMU_DURATION_S = 10


def evaluate_clip(clip: Path, sensor: str) -> list[tuple[float, float, float, float]]:
    """Return (fraction of metric frames, ATE in cm, tilt error in degrees, frame time in ms) without and with the IMU.

    The two trackers alternate on each frame, so that a change in the machine's speed affects both equally.
    """
    recording = open_recording(clip, ReadOptions(sensor=sensor, imu=True))
    config = TrackerConfig(sensor=sensor)
    frames = list(recording.frames)
    trackers = [
        Tracker(frames[0].camera, config, imu) for imu in (None, Imu(recording.auxiliary_sensors.imu.camera_from_imu))
    ]
    feeds = (
        AuxiliarySensorFeed(RecordedAuxiliarySensors(), trackers[0]),
        AuxiliarySensorFeed(recording.auxiliary_sensors, trackers[1]),
    )
    runs = [], []
    for frame in frames:
        images = frame.decode_images(sensor)
        for tracker, feed, run in zip(trackers, feeds, runs, strict=True):
            start_s = time.perf_counter()
            feed.advance(frame.stamp_ns)
            run.append((tracker.track(stamp_ns=frame.stamp_ns, **images), time.perf_counter() - start_s))
            time.sleep(0.02)
    truth = recording.truth.interpolate(np.array([frame.stamp_ns for frame in frames]))
    metrics = []
    for results, times_s in (zip(*run, strict=True) for run in runs):
        metric_results = [result for result in results if result.metric and result.pose is not None]
        poses = np.array([result.pose for result in metric_results])
        true_poses = truth[[result.frame_index for result in metric_results]]
        imu_results = [result for result in metric_results if result.aiding and result.aiding.imu]
        cosines = [-truth[result.frame_index, 2, :3] @ result.aiding.imu.down for result in imu_results]
        ate_cm = 100 * paths.compute_ate_m(poses, true_poses) if metric_results else np.nan
        tilt_deg = np.degrees(np.arccos(np.median(cosines))) if cosines else np.nan
        metrics.append((len(metric_results) / len(frames), ate_cm, tilt_deg, 1e3 * np.median(times_s)))
    return metrics


def measure_node_cpu_load(clip: Path, with_imu: bool) -> float:
    """Return the fraction of one core that the node uses while only IMU messages are published, after 20 frames.

    The node subscribes to those messages only if `with_imu` is True.
    """
    import rclpy
    from node_cost import CameraNode, read_cpu_time_s
    from rclpy.time import Time
    from sensor_msgs.msg import Imu as ImuMessage

    from xfeat_ros.playback.sandbox import isolate_process, run_node_process

    isolate_process()
    rclpy.init()
    camera = CameraNode(clip, "mono")
    message = ImuMessage()
    message.header.frame_id = next(iter(camera.frame_messages[0].values())).header.frame_id
    publisher = camera.create_publisher(ImuMessage, "imu", 100)
    with run_node_process(["-p", "imu_topic:=imu"] * with_imu) as node:
        camera.play_frames(20, restamp=True)
        start_cpu_s = read_cpu_time_s(node.pid)
        start_s = time.monotonic()
        for index in range(IMU_RATE_HZ * IMU_DURATION_S):
            time.sleep(max(0, start_s + index / IMU_RATE_HZ - time.monotonic()))
            message.header.stamp = Time(seconds=time.monotonic()).to_msg()
            publisher.publish(message)
        return (read_cpu_time_s(node.pid) - start_cpu_s) / (time.monotonic() - start_s)
