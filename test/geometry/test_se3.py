import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from xfeat_ros.geometry.se3 import (
    build_cross_matrix,
    build_transform,
    compute_rotation_angle,
    from_quaternion,
    from_rotation_vector,
    subtract_poses,
    to_quaternion,
    to_rotation_vector,
)

RANDOM_AXES = np.random.default_rng(0).normal(size=(50, 3))
AXES = [axis / np.linalg.norm(axis) for axis in (*np.eye(3), *-np.eye(3), (1, 1, 0), (1, -1, 1), *RANDOM_AXES)]


@pytest.mark.parametrize("angle", [0, 1e-9, 0.3, 2.5, np.pi - 1e-9, np.pi])
def test_quaternions_agree_with_scipy(angle):
    for axis in [*np.eye(3), *np.random.default_rng(0).normal(size=(50, 3))]:
        rotation = Rotation.from_rotvec(angle * axis / np.linalg.norm(axis))
        quaternion = np.array(to_quaternion(rotation.as_matrix()))
        np.testing.assert_allclose(quaternion, Rotation.from_matrix(rotation.as_matrix()).as_quat(), atol=1e-12)
        np.testing.assert_allclose(from_quaternion(*-3 * quaternion), rotation.as_matrix(), atol=1e-12)


@pytest.mark.parametrize("w", [0, np.nan, np.inf])
def test_a_zero_or_non_finite_quaternion_is_rejected(w):
    with pytest.raises(ValueError, match="quaternion"):
        from_quaternion(0, 0, 0, w)


@pytest.mark.parametrize("angle", [0, 1e-200, 1e-12, 1e-6, 0.3, 2.5, np.pi - 1e-3, np.pi - 1e-9])
def test_rotation_vectors_agree_with_opencv_and_are_invertible(angle):
    for axis in AXES:
        rotation = cv2.Rodrigues(angle * axis)[0]
        np.testing.assert_allclose(from_rotation_vector(angle * axis), rotation, rtol=0, atol=1e-14)
        np.testing.assert_allclose(to_rotation_vector(rotation), angle * axis, rtol=0, atol=1e-14 * angle + 1e-100)
        assert compute_rotation_angle(rotation) == pytest.approx(angle, rel=1e-14, abs=1e-100)


@pytest.mark.parametrize("angle", [np.pi, np.pi + 1e-9, 4.0, 2 * np.pi - 1e-6])
def test_a_rotation_of_pi_or_more_gives_the_shortest_equivalent_vector(angle):
    for axis in AXES:
        rotation = cv2.Rodrigues(angle * axis)[0]
        vector = to_rotation_vector(rotation)
        assert np.linalg.norm(vector) == pytest.approx(2 * np.pi - angle, abs=1e-12)
        np.testing.assert_allclose(cv2.Rodrigues(vector)[0], rotation, rtol=0, atol=1e-14)


def test_subtract_poses_returns_the_difference_along_the_common_axes():
    translation, rotation_vector, other_translation, other_vector = np.random.default_rng(0).normal(0, 0.5, (4, 3))
    other = build_transform(cv2.Rodrigues(other_vector)[0], other_translation)
    pose = build_transform(cv2.Rodrigues(rotation_vector)[0] @ other[:3, :3], other_translation + translation)
    assert subtract_poses(pose, other) == pytest.approx(np.r_[translation, rotation_vector])


def test_the_cross_matrix_gives_the_cross_product():
    first, second = RANDOM_AXES[:2]
    assert build_cross_matrix(first) @ second == pytest.approx(np.cross(first, second))
