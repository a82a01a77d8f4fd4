import cv2
import numpy as np
import pytest

from xfeat_ros.features import image_kernels
from xfeat_ros.features.image import prepare_image

pytestmark = [pytest.mark.parametrize("dtype", [np.uint8, np.float32]), pytest.mark.parametrize("seed", range(3))]


def create_random_image(seed, dtype):
    random = np.random.default_rng(seed)
    noise = random.uniform(0, 255, random.integers(64, 200, 2)).astype(np.float32)
    return cv2.blur(noise, (2, 2)).astype(dtype)


def test_smoothing_equals_opencvs_gaussian_blur_of_the_standardised_image(seed, dtype):
    grey = create_random_image(seed, dtype)
    expected = cv2.GaussianBlur(0.02 * grey.astype(np.float32) - 3, (5, 5), image_kernels.SMOOTHING_SIGMA_PX)
    np.testing.assert_allclose(image_kernels.smooth_image(grey, 0.02, -3), expected, atol=1e-5)


def test_neighbour_correlation_of_box_filtered_noise_is_one_half(seed, dtype):
    grey = create_random_image(seed, dtype)
    assert image_kernels.measure_neighbour_correlation(grey, 1, -grey.mean()) == pytest.approx(0.5, abs=0.08)
    assert image_kernels.measure_neighbour_correlation(grey, 0, 0) == 0


def test_detail_is_the_rms_mixed_difference_of_block_means(seed, dtype):
    grey = create_random_image(seed, dtype)
    means = grey[:48, :64].astype(float).reshape(6, 8, 8, 8).mean(axis=(1, 3))
    expected = np.sqrt(np.mean(np.diff(np.diff(means, axis=0), axis=1) ** 2)) / 2
    assert image_kernels.measure_detail(grey, 8, 64, 48) == pytest.approx(expected, rel=1e-4)


def test_a_working_image_does_not_change_when_the_caller_reuses_its_buffer(seed, dtype):
    buffer = create_random_image(seed, dtype)
    image = prepare_image(buffer, 640 * 480)
    expected = image.compute_network_input(image.network_size)
    buffer[:] = 0
    assert np.array_equal(image.compute_network_input(image.network_size), expected)
