"""The result of tracking a frame."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from xfeat_ros.depth.measurements import Depths
from xfeat_ros.features.points import Features
from xfeat_ros.matching.matches import Matches
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.utils.arrays import Array


class State(IntEnum):
    """The values are those of the constants in `Matches.msg`."""

    INITIALIZING = 0  # a segment's first frame, which has no keyframe yet
    TRACKING = 1
    ROTATION_ONLY = 2  # the views show no translation
    LOST = 3
    UNCALIBRATED = 4  # matches without a pose
    PREDICTED = 5  # the pose comes from the IMU or the wheels alone


@dataclass(frozen=True)
class Calibration:
    """The camera parameters that the tracker has estimated beyond the given calibration."""

    disparity_offset_px: float  # that it adds to a stereo rig's disparities, in pixels of the image as received
    disparity_offset_sigma_px: float
    disparity_slope_px: float  # by how much the offset grows from the image's centre to one focal length to the right
    readout_s: float  # of a rolling shutter, from the top row to the bottom one
    readout_sigma_s: float


@dataclass(frozen=True)
class ImuEstimate:
    """The estimates for an IMU that has not been rejected."""

    down: Array  # (3,) the direction of gravity in this camera's optical frame
    down_sigma_rad: float
    gyroscope_bias: Array  # (3,) in the IMU's frame
    accelerometer_bias: Array
    clock_offset_s: float  # how far the IMU's stamps are ahead of the camera's
    # The rotation vector about the camera's axes that corrects `camera_from_imu`; None for an unobserved axis
    rotation_error_rad: tuple[float | None, ...]

    def to_dict(self) -> dict[str, float]:
        """Return the known estimates, by their names in logs and diagnostics."""
        biases = ("gyroscope_bias", self.gyroscope_bias), ("accelerometer_bias", self.accelerometer_bias)
        named = {f"{name}_{axis}": float(bias[k]) for name, bias in biases for k, axis in enumerate("xyz")}
        errors = zip("xyz", self.rotation_error_rad, strict=True)
        named |= {f"imu_rotation_error_{axis}_deg": math.degrees(error) for axis, error in errors if error is not None}
        return named | {"imu_clock_offset_s": self.clock_offset_s}


@dataclass(frozen=True)
class WheelEstimate:
    """The calibration of the wheel odometry. A value is None until the motion has made it observable."""

    distance_factor: float | None  # the true distance over the measured one
    yaw_factor: float | None
    clock_offset_s: float | None  # how far its stamps are ahead of the camera's

    def to_dict(self) -> dict[str, float]:
        """Return the known estimates, by their names in logs and diagnostics."""
        return {f"wheel_{name}": value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class PredictedState:
    """The camera at one stamp, by the IMU and the wheels. An unknown translation has a variance of 1e6."""

    stamp_ns: int
    pose: Array  # (4, 4) as `TrackResult.pose`
    covariance: Array  # (6, 6) of `pose` given the newest keyframe, along the axes of the odometry frame
    twist: Array  # (6,) the linear and the angular velocity, along the camera's axes
    twist_covariance: Array  # (6, 6)


@dataclass(frozen=True)
class Aiding:
    """The outputs of an IMU and wheel odometry."""

    imu_problem: str  # why the IMU's samples were of little or no use for this frame; else empty
    wheel_problem: str
    imu_is_wrong: bool  # Its unit, its sign or its extrinsics are wrong, so its earlier estimates were too.
    imu: ImuEstimate | None
    wheels: WheelEstimate | None
    prediction: PredictedState | None  # before the image was seen; None if unknown, and between TRACKING frames

    @property
    def problems(self) -> list[str]:
        named = ("IMU", self.imu_problem), ("Wheel odometry", self.wheel_problem)
        return [f"{sensor}: {problem}" for sensor, problem in named if problem]

    def to_dict(self) -> dict[str, float]:
        """Return the sensor calibration estimates that are known, by their names in logs and diagnostics."""
        return (self.imu.to_dict() if self.imu else {}) | (self.wheels.to_dict() if self.wheels else {})


@dataclass(frozen=True)
class TrackResult:
    """One frame, with N features and M matches. Poses are 4x4 and between optical frames."""

    state: State
    stamp_ns: int
    frame_index: int  # counts every frame that this tracker has processed
    segment: int  # rises at each restart; poses and scale hold within one segment
    size: tuple[int, int]  # the image's width and height
    features: Features  # matched keypoints are at their refined positions
    track_ids: Array  # (N,) uint64, the same for as long as a point is tracked
    is_keyframe: bool  # later frames are matched against this one
    keyframe_stamp_ns: int | None  # of the keyframe that this frame was matched against
    keyframe_index: int | None
    matches: Matches
    inliers: Array  # (M,) bool
    keyframe_bearings: Array  # (M, 3) unit rays; (0, 3) without a camera
    bearings: Array
    relative_pose: Array | None  # this camera in the keyframe; no translation when ROTATION_ONLY
    covariance: Array | None  # (6, 6) of `relative_pose` in the keyframe: x, y, z, then rotations about them
    pose: Array | None  # this camera in the odometry frame: the first camera's, or for mono the segment's first
    timings_ms: dict[str, float]  # for each of STAGES
    sensor: str
    metric: bool  # lengths are in metres; until a mono map has a scale, they are in its own unit
    unit_translation: bool  # `relative_pose` has a direction only, as mono's unit of length is not yet known
    depths: Depths | None  # of the N features; None unless `metric`
    keyframe_depths: Depths | None  # of the M matched keyframe points
    reason_code: Reason | None  # why the state is not TRACKING, or why a segment began; else None
    depth_problem: str  # why this frame's right or depth image was of no use; else empty
    calibration: Calibration | None  # None without a camera
    aiding: Aiding | None = None  # None without an IMU or wheel odometry

    @property
    def reason(self) -> str:
        """The sentence for `reason_code`, or "" if that is None."""
        return self.reason_code.value if self.reason_code else ""

    @property
    def mode(self) -> str:
        """The kind of this frame's features: sparse or semi_dense."""
        return self.features.mode

    @property
    def num_keypoints(self) -> int:
        return len(self.features)

    @property
    def num_inliers(self) -> int:
        return int(np.count_nonzero(self.inliers))
