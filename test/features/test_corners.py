import cv2
import numpy as np
import pytest

from xfeat_ros.features.corners import compute_corner_probabilities, compute_odd_filters

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("height", "width", "filter_pair_count"), [(32, 32, 1), (64, 160, 2), (224, 96, 3)])
def test_corner_kernels_match_the_pytorch_head(height, width, filter_pair_count):
    from xfeat_ros.features.networks import corner_head

    random = np.random.default_rng(height)
    image = cv2.GaussianBlur(random.normal(0, 4, (height, width)).astype(np.float32), None, 1.5)
    filters = random.normal(0, 0.05, (filter_pair_count, 2, 5, 5)).astype(np.float32)
    expected = corner_head.compute_corner_probabilities(torch.from_numpy(image)[None, None], torch.from_numpy(filters))
    assert expected.std() > 0.02
    halved = cv2.resize(image, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    probabilities = compute_corner_probabilities(halved, compute_odd_filters(filters))
    np.testing.assert_allclose(probabilities, expected[0, 0], atol=1e-4)
