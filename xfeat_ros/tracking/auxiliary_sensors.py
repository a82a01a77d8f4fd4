"""Connects the estimator of `inertial` to tracking: it predicts each frame, judges its pose, and gives its solution.

The sensors' extrinsics refer to the first camera, whose optical frame is the body frame.
"""

from dataclasses import replace

import numpy as np

from xfeat_ros.estimation.body_state import MAX_PERIOD_S, AuxiliaryPrediction
from xfeat_ros.features.frame import Frame
from xfeat_ros.geometry.covariance import rotate_covariance, scale_covariance
from xfeat_ros.geometry.se3 import is_rigid, scale_translation
from xfeat_ros.inertial.diagnosis import MotionHistory
from xfeat_ros.inertial.estimator import Estimator
from xfeat_ros.inertial.factors import IMU_CLOCK, WHEEL_CLOCK
from xfeat_ros.inertial.imu import Imu, ImuStream
from xfeat_ros.inertial.measurements import SensorStreams, VisualPose
from xfeat_ros.inertial.posterior import Posterior
from xfeat_ros.inertial.sensor_monitor import SensorMonitor
from xfeat_ros.inertial.wheels import WheelStream
from xfeat_ros.mapping.local_map import LocalMap
from xfeat_ros.tracking.aiding import build_aiding
from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.tracking.fused_output import FusedFrame, FusedOutput
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.result import PredictedState, State
from xfeat_ros.tracking.result_builder import Solution
from xfeat_ros.utils.arrays import validate_array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.stamps import validate_stamp


class AuxiliarySensors:
    """Without an IMU, and until the first wheel odometry is added, it changes nothing."""

    def __init__(self, imu: Imu | None) -> None:
        self.output = FusedOutput()
        self._streams = SensorStreams(None)
        self._is_active = False  # It stays active without sensors, as the published frame has left the map's.
        self._estimator: Estimator | None = None
        self._clock_offsets_s = np.zeros(2)  # of the IMU and the wheels
        # Of the current frame
        self._map: LocalMap | None = None  # as it was before that frame
        self._prediction: Posterior | None = None
        self._visual: VisualPose | None = None
        self._reference_from_keyframe = np.eye(4)
        self.set_imu(imu)

    @property
    def imu(self) -> Imu | None:
        return self._streams.imu.imu if self._streams.imu else None

    @property
    def has_odometry(self) -> bool:
        return self._streams.has_wheels

    @property
    def changes_unit(self) -> bool:
        """True if a mono map has a new scale, which the results adopt at the next keyframe."""
        return (
            self._map is not None and not (self._map.is_metric or self.output.gives_scale) and self._scale is not None
        )

    @property
    def metres_per_unit(self) -> float | None:
        """The scale of a mono map, if it is known."""
        return self._scale and 1 / self._scale[0]

    @property
    def _scale(self) -> tuple[float, float] | None:
        return self._estimator.scale if self._estimator else None

    def set_imu(self, imu: Imu | None) -> None:
        if not isinstance(imu, Imu | None):
            raise InputError(f"imu must be an Imu or None, not {type(imu).__name__}")
        self._streams.imu = ImuStream(imu) if imu else None
        self._is_active |= imu is not None
        self._clock_offsets_s[0] = 0
        self.restart()

    def forget_odometry(self) -> None:
        self._streams.wheels = WheelStream()
        self._clock_offsets_s[1] = 0
        self.restart()

    def restart(self, has_clock_jumped: bool = False) -> None:
        """Discard all estimates but the clock offsets."""
        self._estimator = self._prediction = self._map = None
        self.output.gives_scale = False
        if has_clock_jumped:
            for samples in self._streams.buffers:
                samples.discard_previous_epoch()

    def add_imu(self, stamp_ns: object, angular_velocity: object, linear_acceleration: object) -> None:
        if self._streams.imu is None:
            raise InputError("add_imu needs the IMU's extrinsics: give the tracker imu=Imu(camera_from_imu=...)")
        values = validate_array(
            (angular_velocity, linear_acceleration), (2, 3), "angular_velocity and linear_acceleration"
        )
        self._streams.imu.samples.add(validate_stamp(stamp_ns), values)

    def add_odometry(self, stamp_ns: object, odom_from_camera: object) -> None:
        pose = validate_array(odom_from_camera, (4, 4), "odom_from_camera")
        self._streams.wheels.samples.add(validate_stamp(stamp_ns), pose if is_rigid(pose) else np.full((4, 4), np.nan))
        self._is_active = True

    def has_samples(self, stamp_ns: int) -> tuple[bool, bool]:
        imu_stamp_ns, wheel_stamp_ns = (stamp_ns + round(1e9 * offset_s) for offset_s in self._clock_offsets_s)
        has_imu = self._streams.imu is not None and self._streams.imu.samples.has_reached(imu_stamp_ns)
        return has_imu, self._streams.wheels.samples.has_reached(wheel_stamp_ns)

    def predict_state(self, stamp_ns: int) -> PredictedState | None:
        """Return the camera at `stamp_ns`, or None unless the results are metric and the sensors cover that stamp."""
        if not (self._estimator and self.output.last_solution and self.output.last_solution.is_metric):
            return None
        if stamp_ns < (frame_ns := self._estimator.frame.stamp_ns):
            return None
        if not (posterior := self._estimator.predict(max(stamp_ns, frame_ns + 1))).has_rotation:
            return None
        return replace(self.output.build_predicted_state(posterior, is_frame=False), stamp_ns=stamp_ns)

    # The steps of a frame, in their order.

    def adjust_keyframes(self, local_map: LocalMap) -> None:
        """Optimise the window after the bundle adjustment of `local_map`, and move the newest keyframe accordingly."""
        if self._estimator:
            table = local_map.keyframe_table
            self._estimator.adjust_keyframes(dict(zip(table["id"].tolist(), table["odom_from_body"], strict=True)))
            self.output.move_keyframe(self._estimator.world_from_keyframe)

    def predict_pose(self, stamp_ns: int, local_map: LocalMap | None) -> AuxiliaryPrediction | None:
        """Return the body at a frame's `stamp_ns`, if the sensors give it. `local_map` is None between segments."""
        self._map = local_map
        self._visual = None
        if self._estimator is None and local_map and self._is_active:
            self.output.start_estimator(local_map.odom_from_cameras[-1], local_map.is_metric, is_new_map=False)
            self._start_estimator(local_map.keyframes[-1].frame, local_map.is_metric)
        self._prediction = prediction = self._estimator.predict(stamp_ns) if self._estimator else None
        if local_map is None or prediction is None or not prediction.has_rotation:
            return None
        pose, covariance = prediction.relative_pose
        scale, scale_sigma = self._scale or (1.0, 0.0)
        covariance = covariance.copy()
        covariance[:3, :3] += scale_sigma**2 * np.outer(pose[:3, 3], pose[:3, 3])
        map_from_keyframe = local_map.odom_from_cameras[-1]
        return AuxiliaryPrediction(
            map_from_keyframe @ scale_translation(scale, pose),
            rotate_covariance(scale_covariance(scale, covariance), map_from_keyframe[:3, :3]),
            prediction.has_relative_position and self._scale is not None,
            prediction.angular_velocity,
        )

    def verify_estimate(self, estimate: Estimate) -> Estimate:
        """Solve the frame with the pose of `estimate`. Return that, or its rejection if it is outvoted."""
        local_map, pose = self._map, estimate.pose
        if not (self._estimator and self._prediction and local_map and pose) or estimate.failure:
            return estimate
        # The estimator needs the pose in the newest keyframe, even if the frame was relocalised against an older one.
        reference_index = local_map.keyframes.index(estimate.keyframe)
        self._reference_from_keyframe = local_map.cameras_from_odom[reference_index] @ local_map.odom_from_cameras[-1]
        map_from_body = local_map.odom_from_cameras[reference_index] @ pose.keyframe_from_camera
        self._visual = VisualPose(
            local_map.cameras_from_odom[-1] @ map_from_body,
            rotate_covariance(pose.covariance, self._reference_from_keyframe[:3, :3].T),
            pose.has_scale,
            estimate.is_weak,
            pose.bias_sigmas,
        )
        self._estimator.monitor.history.add_pose(estimate.frame.stamp_ns, map_from_body)
        is_outvoted = self._estimator.update(self._prediction, self._visual).is_camera_outvoted
        return estimate.reject(Reason.CONTRADICTS_SENSORS) if is_outvoted else estimate

    def fuse_solution(self, solution: Solution, frame: Frame) -> Solution:
        """Return the camera's own `solution` as the estimator has solved the frame, in metres if it can be."""
        if solution.state is not State.UNCALIBRATED and self._is_active:
            solution = self.output.last_solution = self._fuse_solution(solution, frame)
        added_count = self.output.added_segment_count
        return solution._replace(segment=solution.segment + added_count) if added_count else solution

    def _start_estimator(self, keyframe: Frame, is_metric_map: bool) -> Estimator:
        monitor = self._estimator.monitor if self._estimator else SensorMonitor(self._streams, is_metric_map)
        self._estimator = Estimator(monitor, keyframe.stamp_ns, keyframe.index, self._clock_offsets_s)
        return self._estimator

    def _fuse_solution(self, solution: Solution, frame: Frame) -> Solution:
        estimator, prediction = self._estimator, self._prediction
        is_new_map = solution.state is State.INITIALIZING
        predicted_state = None
        if estimator and prediction:
            if prediction.has_rotation and not self._continues_tracking(solution, prediction):
                predicted_state = self.output.build_predicted_state(prediction, is_frame=True)
            if self._visual is None:
                estimator.update(prediction, None)
        if is_new_map and solution.pose is not None and not (estimator and estimator.frame.has_rotation):
            self.output.start_estimator(solution.pose, solution.is_metric, is_new_map=True)
            estimator = self._start_estimator(frame, solution.is_metric)
        if estimator is None:
            return solution
        self._clock_offsets_s = estimator.frame.window.values[[IMU_CLOCK, WHEEL_CLOCK]]
        if self._streams.imu or self._streams.has_wheels:
            solution = solution._replace(aiding=build_aiding(estimator, self._streams, predicted_state))
        if not (is_new_map or (self._map and estimator.frame.has_rotation)):
            return solution._replace(is_metric=solution.is_metric or self.output.gives_scale)
        map_from_keyframe = self._map.odom_from_cameras[-1] if self._map else np.eye(4)
        solution = self.output.convert_solution(
            solution,
            FusedFrame(
                frame.index,
                estimator.frame,
                estimator.scale,
                map_from_keyframe,
                self._visual,
                self._reference_from_keyframe,
            ),
        )
        if solution.is_keyframe:
            keeps_unit = not is_new_map and (estimator.has_scale or bool(self._visual and self._visual.has_position))
            estimator.add_keyframe(frame.index, self.output.is_keyframe_origin, keeps_unit)
        if is_new_map:  # Its first keyframe has no bundle adjustment.
            estimator.monitor.history = MotionHistory()
            estimator.adjust_keyframes({})
            self.output.move_keyframe(estimator.world_from_keyframe)
        return solution

    def _continues_tracking(self, solution: Solution, prediction: Posterior) -> bool:
        """Return True if the camera alone gives the whole step from the previous frame, in a known unit."""
        last_state = self.output.last_solution.state if self.output.last_solution else None
        is_recent = prediction.interval.state["period_s"][0] < MAX_PERIOD_S
        return bool(solution.state is last_state is State.TRACKING and is_recent and self._scale)
