"""Compares the derivatives of each lens model with finite differences."""

import numpy as np
import pytest
from finite_differences import differentiate

from xfeat_ros import Camera
from xfeat_ros.geometry.lenses import LENS_MODELS, differentiate_rays

K = np.array([[460.0, 0, 367], [0, 457, 248], [0, 0, 1]])
RATIONAL_COEFFICIENTS = [0.328, -0.071, -3e-5, 2e-5, -0.003, 0.728, -0.036, -0.022]
THIN_PRISM_AND_TILT_COEFFICIENTS = [0.004, -0.001, -0.003, 0.002, 0.02, -0.03]
COEFFICIENTS = {
    "plumb_bob": [-0.283, 0.074, 2e-4, 2e-5],
    "rational_polynomial": RATIONAL_COEFFICIENTS + THIN_PRISM_AND_TILT_COEFFICIENTS,
    "equidistant": [-0.003, 0.054, -0.052, 0.011],
    "omni": [0.8, -0.05, 0.01, 1e-3, -1e-3],
    "double_sphere": [-0.18, 0.59],
    "eucm": [0.63, 1.04],
}


@pytest.mark.parametrize("model", LENS_MODELS)
@pytest.mark.parametrize("is_distorted", [False, True])
def test_ray_derivatives_match_finite_differences_of_unprojection(model, is_distorted):
    camera = Camera(752, 480, K, COEFFICIENTS[model] if is_distorted else [0, model == "eucm"], model)
    pixels = np.vstack([np.random.default_rng(0).uniform(0, (751, 479), (100, 2)), [(0, 0), (751, 479), (367, 248)]])
    expected = differentiate(lambda step: camera.unproject(pixels + step), 2, step_size=0.1).swapaxes(1, 2)
    derivatives = differentiate_rays(camera.lens, pixels, camera.unproject(pixels))
    assert derivatives == pytest.approx(expected, abs=1e-4 / camera.focal_px)
