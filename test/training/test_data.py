"""Source images, view pairs and losses."""

import clips
import cv2
import numpy as np
import pytest
import torch
from scenes import add_noise

from xfeat_ros import InputError
from xfeat_ros.features.networks.loading import load_network
from xfeat_ros.features.weights import load_weights
from xfeat_ros.io.inputs import read_images
from xfeat_ros.training import dataset
from xfeat_ros.training.augmentation import VIEW_SIZE, create_view_pair, degrade_views
from xfeat_ros.training.batches import BatchSampler
from xfeat_ros.training.losses import LOSS_WEIGHTS, compute_losses
from xfeat_ros.training.procedural import draw_procedural_image


def test_a_procedural_image_depends_only_on_its_seed_and_index():
    first, *others, repeated = (draw_procedural_image(seed, index) for seed, index in ((0, 0), (0, 1), (1, 0), (0, 0)))
    assert np.array_equal(first, repeated)
    assert not any(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("seed", range(8))
def test_the_homography_maps_the_second_view_to_the_first(seed):
    random = np.random.default_rng(seed)
    texture = cv2.GaussianBlur(random.random(random.integers(100, 700, 2)), (0, 0), 3)
    pair = create_view_pair(cv2.normalize(texture, None, 0, 255, cv2.NORM_MINMAX).astype(np.uint8), random)
    first = pair.views[0]
    warped_second = cv2.warpPerspective(pair.views[1], pair.first_from_second, VIEW_SIZE)
    detail = [(view - cv2.GaussianBlur(view, (0, 0), 6))[88:168, 120:200] for view in (first, warped_second)]
    correlations = cv2.matchTemplate(detail[0], detail[1][3:-3, 3:-3], cv2.TM_CCOEFF_NORMED)
    assert np.unravel_index(correlations.argmax(), correlations.shape) == (3, 3)
    assert correlations.max() > 0.8


def test_degradation_does_not_shift_the_image():
    y, x = np.indices(VIEW_SIZE[::-1])
    spots = np.stack(2 * [np.exp(-((x - 150.3) ** 2 + (y - 120.6) ** 2) / 50)]).astype(np.float32)
    random = np.random.default_rng(0)
    mean = np.mean([degrade_views(spots, random) for _ in range(60)], axis=(0, 1))
    assert mean.max() < 0.98
    assert [np.average(coordinates, weights=mean**2) for coordinates in (x, y)] == pytest.approx(
        [150.3, 120.6], abs=0.1
    )


@pytest.mark.parametrize("network", ["small", "xfeat"])
def test_correspondence_losses_are_lowest_for_the_true_homography(walk, network):
    source_image = cv2.cvtColor(walk[0][0], cv2.COLOR_BGR2GRAY)
    model = load_network(load_weights(network))
    batch = BatchSampler(lambda _: source_image, model, network == "small", 0, "cpu")(0)
    true_losses = compute_losses(model, batch)
    assert true_losses.keys() == LOSS_WEIGHTS.keys()
    warps = batch.first_from_second.clone()
    for shift in ((4, 0), (-4, 0), (0, 4), (0, -4)):
        batch.first_from_second[:] = torch.tensor([[1.0, 0, shift[0]], [0, 1, shift[1]], [0, 0, 1]]) @ warps
        shifted_losses = compute_losses(model, batch)
        assert all(shifted_losses[name] > true_losses[name] for name in ("dual softmax", "offsets"))


def test_a_long_recording_is_subsampled_uniformly_and_its_end_is_held_out(monkeypatch):
    monkeypatch.setattr(dataset, "MAX_FRAMES", 40)
    x = np.broadcast_to(np.arange(320), (32, 320))
    image_dataset = dataset.create_recorded_dataset(
        [((x > 10 + index).astype(np.uint16) * 4000 for index in range(300))], 0
    )

    def decode_frame_indices(images):
        """Return the sorted frame indices of `images`, which are encoded in the width of the black band."""
        return sorted({int(np.count_nonzero(np.atleast_3d(image)[0, :, 0] == 0)) - 11 for image in images})

    assert decode_frame_indices(map(image_dataset.get_source_image, range(1000))) == list(range(0, 272, 8))
    assert decode_frame_indices(image_dataset.held_out) == list(range(272, 300, 8))


def test_blank_images_do_not_count_as_training_data(walk):
    with pytest.raises(InputError, match="two images that are not blank"):
        dataset.create_recorded_dataset([[walk[0][0], *np.zeros((5, 64, 64), np.uint8)]], 0)


def test_images_are_read_without_a_calibration_and_corrupt_ones_are_skipped(tmp_path, walk):
    clip_directory = clips.write_tum_dataset(tmp_path / "clip", walk[0][:4], walk[1])
    (clip_directory / "camera.yaml").unlink()
    min((clip_directory / "rgb").iterdir()).write_bytes(b"half")
    video = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 30, (640, 480))
    for image in walk[0][:4]:
        video.write(image)
    video.release()
    assert [
        len(list(read_images(path))) for path in (clip_directory, clip_directory / "rgb", tmp_path / "clip.avi")
    ] == [3, 3, 4]


def test_the_two_views_of_a_recording_show_one_scene_but_share_no_noise(walk):
    random = np.random.default_rng(0)
    frames = [add_noise(image, random, 12) for image in walk[0][:3]]
    source_image = dataset.create_recorded_dataset([frames[:2]], 0).get_source_image(0).astype(np.float32)
    fine = source_image - cv2.blur(source_image, (3, 3))
    coarse = cv2.blur(source_image, (7, 7))
    assert np.corrcoef(fine.reshape(-1, 2).T)[0, 1] < 0.6 < 0.95 < np.corrcoef(coarse.reshape(-1, 2).T)[0, 1]

    scene_and_black = np.uint8(np.dstack([coarse[..., 0], np.zeros((480, 640))]))
    pair = create_view_pair(scene_and_black, random)
    assert pair.views[0].std() > 3 * pair.views[1].std()
    assert pair.teacher_views[1].std() > 3 * pair.teacher_views[0].std()


def test_unrelated_images_are_not_aligned():
    images = [draw_procedural_image(0, index) for index in range(12)]
    image_dataset = dataset.create_recorded_dataset([images], 0)
    assert all(image_dataset.get_source_image(pair_index).ndim == 2 for pair_index in range(40))
