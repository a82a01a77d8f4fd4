"""Runs the estimator of `inertial` on simulated visual poses, an IMU and wheel odometry."""

from dataclasses import dataclass, field

import numpy as np
import robot
from robot import CAMERA_FROM_IMU, compute_oscillating_pose

from xfeat_ros import Imu
from xfeat_ros.evaluation.scene import build_pose
from xfeat_ros.geometry.se3 import scale_translation, subtract_poses
from xfeat_ros.inertial.estimator import Estimator
from xfeat_ros.inertial.factors import CAMERA_ROTATION
from xfeat_ros.inertial.measurements import SensorStreams, VisualPose
from xfeat_ros.inertial.sensor_monitor import SensorMonitor
from xfeat_ros.tracking.aiding import build_aiding
from xfeat_ros.tracking.state_machine import TIMEOUT_FRAMES

FRAME_COUNT = 120
BLACKOUT = range(100, 120)
KEYFRAME_PERIOD = 8
VISUAL_SIGMAS = np.repeat([5e-4, 2e-4], 3)
CHI2_999 = {3: 16.3, 6: 22.5}  # The 99.9% quantile of chi-square, by degrees of freedom.


@dataclass
class EstimatorRun:
    estimator: Estimator
    aidings: list = field(default_factory=list)  # of the frames after the first
    scales: list = field(default_factory=list)
    outvoted_indices: list = field(default_factory=list)
    # For each frame without the camera: (error of the relative pose, its chi-square), or None if there is none.
    predictions: list = field(default_factory=list)

    @property
    def problems(self):
        return {problem for aiding in self.aidings for problem in aiding.problems}

    @property
    def is_consistent(self):
        """True if the error of every predicted pose is within the 99.9% bound of its covariance."""
        return all(chi2 < CHI2_999[len(error)] for error, chi2 in filter(None, self.predictions))


def run_estimator(
    trajectory=compute_oscillating_pose,
    imu=None,
    wheels=None,
    camera_from_imu=CAMERA_FROM_IMU,
    units_per_m=None,
    blackout=BLACKOUT,
    frame_count=FRAME_COUNT,
    visual_trajectory=None,
    seed=0,
):
    """Return the `EstimatorRun` on noisy visual poses along `trajectory`, or along `visual_trajectory` if given.

    `imu` and `wheels` are (stamps_ns, values) or None. The frame indices in `blackout` have no visual pose. With
    `units_per_m` the map is monocular, with that scale.
    """
    streams = SensorStreams(imu and Imu(camera_from_imu))
    rng = np.random.default_rng(seed)
    for stream, sensor_samples in zip((streams.imu, streams.wheels), (imu, wheels), strict=True):
        for stamp_ns, values in zip(*sensor_samples or ((), ()), strict=True):
            stream.samples.add(int(stamp_ns), values)
    stamps_ns = robot.make_frame_stamps(frame_count)
    estimator = Estimator(SensorMonitor(streams, units_per_m is None), stamps_ns[0], 0, np.zeros(2))
    run = EstimatorRun(estimator)
    visual_trajectory = visual_trajectory or trajectory
    keyframe_s = 0
    for index, stamp_ns in enumerate(stamps_ns[1:], 1):
        time_s = robot.to_elapsed_s(stamp_ns)
        visual = None
        if index not in blackout:
            map_from_keyframe = scale_translation(units_per_m or 1, visual_trajectory(keyframe_s))
            noise = VISUAL_SIGMAS * rng.standard_normal(6)
            pose = np.linalg.solve(map_from_keyframe, scale_translation(units_per_m or 1, visual_trajectory(time_s)))
            pose = build_pose(noise[:3], np.degrees(noise[3:])) @ pose
            visual = VisualPose(
                pose, np.diag(VISUAL_SIGMAS**2), has_position=True, is_weak=False, bias_sigmas=np.zeros(6)
            )
            estimator.monitor.history.add_pose(stamp_ns, map_from_keyframe @ pose)
        frame = estimator.update(estimator.predict(stamp_ns), visual)
        run.aidings.append(build_aiding(estimator, streams, None))
        run.scales.append(estimator.scale)
        if not frame.is_used[CAMERA_ROTATION]:
            run.outvoted_indices += [index] if visual else []
            pose, covariance = frame.relative_pose
            axes = slice(0 if frame.has_position else 3, 6)
            error = subtract_poses(pose, np.linalg.solve(trajectory(keyframe_s), trajectory(time_s)))[axes]
            chi2 = error @ np.linalg.solve(covariance[axes, axes], error)
            run.predictions.append((error, chi2) if frame.has_rotation else None)
        # As in the tracker, a mono map that stays outvoted is replaced.
        is_new_map = (
            bool(units_per_m) and run.outvoted_indices[-TIMEOUT_FRAMES:] == [*range(index + 1)][-TIMEOUT_FRAMES:]
        )
        if is_new_map or (frame.is_used[CAMERA_ROTATION] and index % KEYFRAME_PERIOD == 0):
            estimator.add_keyframe(index, is_origin=is_new_map, keeps_unit=not is_new_map)
            estimator.adjust_keyframes({})
            keyframe_s = time_s
    return run
