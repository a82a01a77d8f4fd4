"""Converts `sensor_msgs/Imu` messages from one topic or two to whole samples, for the node and the bag reader."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from xfeat_ros.inertial.imu import MAX_GAP_S
from xfeat_ros.io.messages import get_imu_readings
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.stamps import CLOCK_JUMP_NS

ABSENT_COVARIANCE = -1  # As the first element of a covariance, it marks a reading that the sensor does not measure.
MAX_GAP_NS = round(1e9 * MAX_GAP_S)
MAX_BUFFER_LENGTH = 20_000  # of one topic's readings, while they wait for the other topic's
RETENTION_NS = 10**9  # before the latest whole sample, for messages that arrive out of order

Vector = Sequence[float]
ImuSample = tuple[int, Vector, Vector]  # stamp_ns, angular velocity, linear acceleration


def detect_readings(message: Any) -> tuple[bool, bool]:
    """Return whether `message` has (an angular velocity, a linear acceleration) that is present and not zero."""
    angular_velocity, acceleration = _read_present_vectors(message)
    return any(angular_velocity or ()), any(acceleration or ())


def _read_present_vectors(message: Any) -> tuple[Vector | None, Vector | None]:
    """Return (angular velocity, linear acceleration), with None for one whose covariance marks it as absent."""
    angular_velocity, acceleration = get_imu_readings(message)
    return (
        None if message.angular_velocity_covariance[0] == ABSENT_COVARIANCE else angular_velocity,
        None if message.linear_acceleration_covariance[0] == ABSENT_COVARIANCE else acceleration,
    )


class _ReadingBuffer:
    """One topic's readings, sorted by stamp."""

    def __init__(self) -> None:
        self.stamps_ns: list[int] = []
        self.vectors: list[Vector] = []
        self.last_added_ns: int | None = None

    def insert(self, stamp_ns: int, vector: Vector) -> int:
        """Insert a reading, and return its index. A backward clock jump discards the readings before it."""
        if self.last_added_ns is not None and stamp_ns < self.last_added_ns - CLOCK_JUMP_NS:
            self.delete(slice(None))
        if len(self.stamps_ns) >= MAX_BUFFER_LENGTH:
            self.delete(slice(MAX_BUFFER_LENGTH // 10))
        self.last_added_ns = stamp_ns
        index = bisect_right(self.stamps_ns, stamp_ns)
        self.stamps_ns.insert(index, stamp_ns)
        self.vectors.insert(index, vector)
        return index

    def delete(self, rows: slice) -> None:
        del self.stamps_ns[rows], self.vectors[rows]


class ImuDecoder:
    """Returns a sample at each stamp of `imu_topic` for which both readings are known.

    With an `accelerometer_topic`, its acceleration is interpolated to those stamps. The samples do not depend on how
    the two topics' messages are interleaved.
    """

    def __init__(self, imu_topic: str, accelerometer_topic: str = "") -> None:
        self._imu_topic = imu_topic
        self._accelerometer_topic = accelerometer_topic
        self._angular_velocities = _ReadingBuffer()  # that have no acceleration yet
        self._accelerations = _ReadingBuffer()
        self._accelerometer_from_gyroscope: Array | None = None  # (3, 3), or None if their axes are the same
        self._has_rotated = False
        self._first_acceleration: Vector | None = None
        self._has_acceleration_changed = False
        self._imu_problem = ""  # of the latest message on each topic
        self._accelerometer_problem = ""

    @property
    def problem(self) -> str:
        """Why the latest messages give no sample, or ""."""
        if problem := self._imu_problem or self._accelerometer_problem:
            return problem
        gyroscope_ns = self._angular_velocities.last_added_ns
        accelerometer_ns = self._accelerations.last_added_ns
        if gyroscope_ns is None or accelerometer_ns is None or abs(gyroscope_ns - accelerometer_ns) <= CLOCK_JUMP_NS:
            return ""
        return (
            f"the latest stamps on {self._imu_topic} and {self._accelerometer_topic} differ by over "
            f"{CLOCK_JUMP_NS / 1e9:g} s: one has stopped or uses another clock"
        )

    def set_extrinsics(self, camera_from_gyroscope: Array, camera_from_accelerometer: Array) -> None:
        """Give later samples along the accelerometer's axes. Its frame is the IMU's, as its position matters."""
        rotation = camera_from_accelerometer[:3, :3].T @ camera_from_gyroscope[:3, :3]
        self._accelerometer_from_gyroscope = None if np.allclose(rotation, np.eye(3)) else rotation

    def add_imu_message(self, stamp_ns: int, message: Any) -> list[ImuSample]:
        """Add a message of `imu_topic`, and return the samples that it completes."""
        angular_velocity, acceleration = _read_present_vectors(message)
        if angular_velocity is None or not self._is_gyroscope_present(angular_velocity, acceleration):
            self._imu_problem = (
                f"{self._imu_topic} has no angular velocity. Set imu_topic to the gyroscope's topic, and "
                "accelerometer_topic to the accelerometer's"
            )
            return []
        self._imu_problem = ""
        if self._accelerometer_topic:
            self._angular_velocities.insert(stamp_ns, angular_velocity)
            return self._merge_readings(stamp_ns, stamp_ns)
        # A message with six zeros is a fault of the sensor, which the tracker detects.
        if acceleration is None or (any(angular_velocity) and not any(acceleration)):
            self._imu_problem = (
                f"{self._imu_topic} has no acceleration. Set accelerometer_topic to the accelerometer's topic"
            )
            return []
        return [(stamp_ns, angular_velocity, acceleration)]

    def add_accelerometer_message(self, stamp_ns: int, message: Any) -> list[ImuSample]:
        """Add a message of `accelerometer_topic`, and return the samples that it completes."""
        acceleration = _read_present_vectors(message)[1]
        if acceleration is None or not any(acceleration):
            self._accelerometer_problem = (
                f"{self._accelerometer_topic} has no acceleration. Set accelerometer_topic to the accelerometer's topic"
            )
            return []
        self._accelerometer_problem = ""
        self._accelerations.insert(stamp_ns, acceleration)
        return self._merge_readings(stamp_ns - MAX_GAP_NS, stamp_ns + MAX_GAP_NS)

    def _is_gyroscope_present(self, angular_velocity: Vector, acceleration: Vector | None) -> bool:
        """Return False while every angular velocity has been zero, as on RealSense's accelerometer topic.

        A simulator without noise also gives zeros at rest, but its acceleration is then constant too.
        """
        self._has_rotated = self._has_rotated or any(angular_velocity)
        if self._has_rotated:
            return True
        if self._first_acceleration is None:
            self._first_acceleration = acceleration or ()
            return False
        self._has_acceleration_changed |= (acceleration or ()) != self._first_acceleration
        return not self._has_acceleration_changed

    def _merge_readings(self, start_ns: int, end_ns: int) -> list[ImuSample]:
        """Remove and return the samples from `start_ns` to `end_ns` whose acceleration can now be interpolated."""
        pending = self._angular_velocities
        samples: list[ImuSample] = []
        indices = range(bisect_left(pending.stamps_ns, start_ns), bisect_right(pending.stamps_ns, end_ns))
        for index in reversed(indices):
            stamp_ns = pending.stamps_ns[index]
            if (acceleration := self._interpolate_acceleration(stamp_ns)) is not None:
                angular_velocity = pending.vectors[index]
                if self._accelerometer_from_gyroscope is not None:
                    angular_velocity = (self._accelerometer_from_gyroscope @ angular_velocity).tolist()
                samples.append((stamp_ns, angular_velocity, acceleration))
                pending.delete(slice(index, index + 1))
        if samples:
            for buffer in (pending, self._accelerations):
                buffer.delete(slice(bisect_left(buffer.stamps_ns, start_ns - RETENTION_NS)))
        return samples[::-1]

    def _interpolate_acceleration(self, stamp_ns: int) -> Vector | None:
        """Return the acceleration at `stamp_ns`, or None unless it lies between two readings within `MAX_GAP_NS`."""
        stamps_ns = self._accelerations.stamps_ns
        vectors = self._accelerations.vectors
        index = bisect_left(stamps_ns, stamp_ns)
        if index == len(stamps_ns):
            return None
        if stamps_ns[index] == stamp_ns:
            return vectors[index]
        if index == 0 or (gap_ns := stamps_ns[index] - stamps_ns[index - 1]) > MAX_GAP_NS:
            return None
        fraction = (stamp_ns - stamps_ns[index - 1]) / gap_ns
        return [
            before + fraction * (after - before)
            for before, after in zip(vectors[index - 1], vectors[index], strict=True)
        ]
