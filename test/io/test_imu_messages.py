"""Whole IMU samples from the messages of one topic or two."""

from types import SimpleNamespace

import numpy as np
import pytest

from xfeat_ros.evaluation.scene import build_pose
from xfeat_ros.io.imu_messages import MAX_BUFFER_LENGTH, ImuDecoder

ZERO = (0.0, 0.0, 0.0)
RATE = (0.1, 0.2, 0.3)
GRAVITY = (0.0, 0.0, 9.81)
MS = 1_000_000


def make_message(angular_velocity=ZERO, acceleration=ZERO, covariances=(0, 0)):
    return SimpleNamespace(
        angular_velocity=SimpleNamespace(**dict(zip("xyz", angular_velocity, strict=True))),
        linear_acceleration=SimpleNamespace(**dict(zip("xyz", acceleration, strict=True))),
        angular_velocity_covariance=[covariances[0]],
        linear_acceleration_covariance=[covariances[1]],
    )


def compute_acceleration(stamp_ns):
    return (stamp_ns / 1e9, 1 - 2 * stamp_ns / 1e9, 9.81)


def decode_streams(decoder, gyroscope_stamps_ns, accelerometer_stamps_ns, rng):
    """Return the samples from a random interleaving of the two streams, each of which keeps its order."""
    streams = iter(gyroscope_stamps_ns), iter(accelerometer_stamps_ns)
    samples = []
    for index in rng.permutation([0] * len(gyroscope_stamps_ns) + [1] * len(accelerometer_stamps_ns)):
        stamp_ns = int(next(streams[index]))
        if index == 0:
            samples += decoder.add_imu_message(stamp_ns, make_message(RATE))
        else:
            samples += decoder.add_accelerometer_message(stamp_ns, make_message(ZERO, compute_acceleration(stamp_ns)))
    return samples


@pytest.mark.parametrize("seed", range(10))
def test_the_acceleration_is_interpolated_to_the_gyroscope_stamps_for_any_rates_and_interleaving(seed):
    rng = np.random.default_rng(seed)
    gyroscope_ns, accelerometer_ns = (
        np.arange(rng.integers(50 * MS), 3000 * MS, rng.integers(2 * MS, 20 * MS)) for _ in range(2)
    )
    samples = decode_streams(ImuDecoder("/gyro", "/accel"), gyroscope_ns, accelerometer_ns, rng)
    expected_ns = gyroscope_ns[(gyroscope_ns >= accelerometer_ns[0]) & (gyroscope_ns <= accelerometer_ns[-1])]
    assert [sample[0] for sample in samples] == expected_ns.tolist()
    assert np.allclose([sample[2] for sample in samples], [compute_acceleration(stamp) for stamp in expected_ns])


def test_a_gap_in_the_acceleration_is_not_interpolated_and_a_corrupt_stamp_does_not_block():
    accelerometer_ns = [*range(0, 101 * MS, 10 * MS), 10**15, *range(300 * MS, 401 * MS, 10 * MS)]
    gyroscope_ns = [10**14, *range(0, 401 * MS, 50 * MS)]
    decoder = ImuDecoder("/gyro", "/accel")
    samples = decode_streams(decoder, gyroscope_ns, accelerometer_ns, np.random.default_rng(0))
    stamps_ms = {sample[0] // MS for sample in samples}
    assert {300, 350, 400} <= stamps_ms <= {0, 50, 100, 300, 350, 400}


def test_a_silent_accelerometer_is_reported_and_the_merge_resumes_after_any_backlog():
    decoder = ImuDecoder("/gyro", "/accel")
    end_ns = (MAX_BUFFER_LENGTH + 100) * MS
    assert not decode_streams(decoder, range(MS, end_ns + 1, MS), [0], np.random.default_rng(0))
    assert "one has stopped" in decoder.problem
    assert decoder.add_accelerometer_message(end_ns, make_message(ZERO, GRAVITY)) == [(end_ns, RATE, GRAVITY)]
    assert not decoder.problem


def test_the_angular_velocity_is_rotated_to_the_accelerometer_axes():
    decoder = ImuDecoder("/gyro", "/accel")
    decoder.set_extrinsics(build_pose((1, 0, 0), (0, 0, 90)), np.eye(4))
    ((_, angular_velocity, _),) = decode_streams(decoder, [0], [0], np.random.default_rng(0))
    assert angular_velocity == pytest.approx((-0.2, 0.1, 0.3))


@pytest.mark.parametrize(
    ("angular_velocity", "gravity_scale", "covariances", "expected_problem"),
    [
        (RATE, 0, (0, 0), "no acceleration. Set accelerometer_topic"),
        (RATE, 1, (0, -1), "no acceleration. Set accelerometer_topic"),
        (ZERO, 1, (0, 0), "no angular velocity. Set imu_topic"),
        (RATE, 1, (-1, 0), "no angular velocity. Set imu_topic"),
    ],
)
def test_an_absent_reading_is_never_taken_for_zero(angular_velocity, gravity_scale, covariances, expected_problem):
    decoder = ImuDecoder("/imu")
    for index in range(5):
        acceleration = (0, 0, gravity_scale * (9.81 + 0.01 * index))
        assert not decoder.add_imu_message(index * MS, make_message(angular_velocity, acceleration, covariances))
        assert expected_problem in decoder.problem


def test_zero_angular_velocity_is_a_reading_from_a_noiseless_simulator_or_after_a_rotation():
    simulator = ImuDecoder("/imu")
    assert [len(simulator.add_imu_message(index, make_message(ZERO, GRAVITY))) for index in range(3)] == [0, 1, 1]
    decoder = ImuDecoder("/imu")
    assert decoder.add_imu_message(0, make_message(RATE, GRAVITY))
    assert decoder.add_imu_message(1, make_message(ZERO, (1, 0, 9))) == [(1, ZERO, (1, 0, 9))]
