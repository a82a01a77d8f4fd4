import cv2
import numpy as np
import pytest

from xfeat_ros import Camera, InputError
from xfeat_ros.evaluation.scene import build_pose

K = np.array([[460.0, 0, 367], [0, 457, 248], [0, 0, 1]])
LENSES = {
    "plumb_bob": [-0.283, 0.074, 2e-4, 2e-5],
    "rational_polynomial": [0.328, -0.071, -3e-5, 2e-5, -0.003, 0.728, -0.036, -0.022],
    "equidistant": [-0.003, 0.054, -0.052, 0.011],
}


@pytest.mark.parametrize("model", LENSES)
@pytest.mark.parametrize("seed", range(5))
def test_unproject_inverts_opencv_projection(model, seed):
    random = np.random.default_rng(seed)
    camera = Camera(752, 480, K, np.array(LENSES[model]) * random.uniform(0.995, 1.005, len(LENSES[model])), model)
    pixels = np.vstack([random.uniform(0, (751, 479), (200, 2)), [(0, 0), (751, 479), (367, 248)]])
    rays = camera.unproject(pixels)
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    assert project(rays[:, None], np.zeros(3), np.zeros(3), K, camera.D)[0][:, 0] == pytest.approx(pixels, abs=1e-6)
    assert np.linalg.norm(rays, axis=1) == pytest.approx(1)
    assert camera.project(rays * random.uniform(0.1, 9, (len(rays), 1))) == pytest.approx(pixels, abs=1e-6)


def test_fisheye_unprojects_beyond_90_degrees():
    ray = Camera(752, 480, K, model="equidistant").unproject(np.array([[367 + 460 * np.radians(100), 248]]))[0]
    assert ray == pytest.approx([np.sin(np.radians(100)), 0, np.cos(np.radians(100))])


def test_unproject_returns_nan_outside_the_monotonic_range():
    assert np.isnan(Camera(752, 480, K, [-0.5]).unproject(np.array([[0.0, 0.0]]))).all()


def test_resize_preserves_corner_rays():
    camera = Camera(752, 480, K, LENSES["plumb_bob"])
    corners = camera.unproject(np.array([[-0.5, -0.5], [751.5, 479.5]]))
    assert camera.resize(376, 240).unproject(np.array([[-0.5, -0.5], [375.5, 239.5]])) == pytest.approx(corners)
    with pytest.raises(InputError, match=r"640x480.*752x480"):
        camera.resize(640, 480)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"K": np.zeros((3, 3))}, "positive focal"),
        ({"K": K.T}, "K must be"),
        ({"D": [np.nan]}, "NaN"),
        ({"D": [0.1] * 5, "model": "equidistant"}, "at most 4"),
        ({"model": "fov"}, "fov"),
        ({"width": 0}, "0x480"),
    ],
)
def test_invalid_calibration_raises_input_error(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Camera(**{"width": 752, "height": 480, "K": K} | overrides)


def test_project_returns_nan_outside_the_valid_range():
    assert np.isnan(Camera(752, 480, K, [-0.3]).project(np.array([(0.1, 0, -1), (1.5, 0, 1), (1, 0, 0)]))).all()


@pytest.mark.parametrize(
    ("rig", "expected_message"),
    [
        ({"baseline": 0}, "baseline is zero"),
        ({"baseline": -0.1}, "swapped"),
        ({"baseline": np.nan}, "NaN"),
        ({"right": Camera(752, 480, K)}, "both right and right_from_left"),
        ({"right": Camera(752, 480, K), "right_from_left": build_pose((0.1, 0, 0))}, "swapped"),
        ({"right": Camera(752, 480, K), "right_from_left": build_pose((0, 0, 0.1))}, "side by side"),
        ({"right": Camera(752, 480, K), "right_from_left": 2 * build_pose((-0.1, 0, 0))}, "not a rigid"),
    ],
)
def test_invalid_stereo_rig_raises_input_error(rig, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Camera(752, 480, K, **rig)


@pytest.mark.parametrize("count", [12, 14])
def test_thin_prism_and_tilt_coefficients_match_opencv(count):
    coefficients = np.r_[LENSES["rational_polynomial"], 0.004, -0.001, -0.003, 0.002, 0.02, -0.03][:count]
    camera = Camera(752, 480, K, coefficients, "rational_polynomial")
    pixels = np.random.default_rng(count).uniform(50, (700, 430), (200, 2))
    rays = camera.unproject(pixels)
    assert cv2.projectPoints(rays, np.zeros(3), np.zeros(3), K, coefficients)[0][:, 0] == pytest.approx(
        pixels, abs=1e-6
    )
    assert camera.project(rays) == pytest.approx(pixels, abs=1e-6)


def compute_denominator(model, x, y, z, first_coefficient, second_coefficient):
    """Return the denominator of the projection of (x, y, z) under `model`, as in Usenko et al. (2018)."""
    d = np.sqrt(x * x + y * y + z * z)
    if model == "omni":
        return z + first_coefficient * d
    if model == "eucm":
        return first_coefficient * np.sqrt(second_coefficient * (x * x + y * y) + z * z) + (1 - first_coefficient) * z
    return second_coefficient * np.sqrt(x * x + y * y + (first_coefficient * d + z) ** 2) + (1 - second_coefficient) * (
        first_coefficient * d + z
    )


@pytest.mark.parametrize(
    ("model", "coefficients"),
    [("omni", (0.8, 0)), ("omni", (3.6, 0)), ("eucm", (0.63, 1.04)), ("double_sphere", (-0.18, 0.59))],
)
def test_sphere_models_match_published_formulas_and_are_invertible(model, coefficients):
    rays = np.random.default_rng(0).normal((0, 0, 0.8), (1, 1, 0.3), (300, 3))
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    camera = Camera(752, 480, K, coefficients, model)
    expected = rays[:, :2] / compute_denominator(model, *rays.T, *coefficients)[:, None] * K.diagonal()[:2] + K[:2, 2]
    assert camera.project(3 * rays) == pytest.approx(expected)
    assert camera.unproject(expected) == pytest.approx(rays)
    assert np.isnan(camera.project(np.array([[0.1, 0, -1]]))).all()
    assert camera.project(np.array([[1e-4, 0, 1]]))[0, 0] - K[0, 2] == pytest.approx(1e-4 * camera.focal_px, rel=0.01)
