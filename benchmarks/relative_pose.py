"""Relative pose from two images: the area under the curve of its error, as for ScanNet-1500 and MegaDepth-1500."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from xfeat_ros import Matcher
from xfeat_ros.evaluation.pose_errors import compute_direction_errors_deg, compute_rotation_errors_deg
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.images import get_image_size, rescale_points

AUC_THRESHOLDS_DEG = (5, 10, 20)
SCANNET_SIZE = (640, 480)
RANSAC_THRESHOLD_PX = 1.5  # in the resized images
PERMUTATION_COUNT = 5  # RANSAC's variance is large, so each pair is estimated from this many orders of its matches.


@dataclass(frozen=True)
class View:
    path: Path
    K: Array  # (3, 3) intrinsics of the image as stored
    size: tuple[int, int]  # (width, height) to which the image is resized for matching


@dataclass(frozen=True)
class Pair:
    first: View
    second: View
    second_from_first: Array


def read_pairs(directory: Path) -> Iterator[Pair]:
    """Yield the pairs of the XFeat authors' `megadepth_1500.json`, or else of SuperGlue's ScanNet list `pairs.txt`."""
    if (megadepth_path := directory / "megadepth_1500.json").exists():
        for row in json.loads(megadepth_path.read_text()):
            views = (
                View(directory / row["pair_names"][i], np.array(row[f"K{i}"]), tuple(row[f"size{i}_hw"][::-1]))
                for i in (0, 1)
            )
            yield Pair(*views, np.array(row["T_0to1"]))
        return
    for fields in filter(None, map(str.split, (directory / "pairs.txt").read_text().splitlines())):
        if fields[2:4] != ["0", "0"]:
            raise ValueError(
                f"pairs.txt lists the image rotations {fields[2:4]} for {fields[0]} and {fields[1]}; "
                "both must be 0, as for every ScanNet pair"
            )
        *matrices, pose = np.split(np.array(fields[4:], float), [9, 18])
        views = (
            View(_find_scannet_image(directory, fields[i]), matrices[i].reshape(3, 3), SCANNET_SIZE) for i in (0, 1)
        )
        yield Pair(*views, pose.reshape(4, 4))


def compute_pose_auc(directory: Path, settings: dict[str, Any]) -> list[float]:
    """Return the AUC of the pose errors of `Matcher(**settings)` at each of `AUC_THRESHOLDS_DEG`."""
    matcher = Matcher(**settings)
    errors_deg = np.sort([error for pair in read_pairs(directory) for error in _measure_pair_errors_deg(matcher, pair)])
    return [np.mean((1 - errors_deg / threshold_deg).clip(min=0)) for threshold_deg in AUC_THRESHOLDS_DEG]


def _find_scannet_image(directory: Path, name: str) -> Path:
    """Return `directory/images/name` if it exists, or else the image's path in the ScanNet-1500 download's layout."""
    if (listed_path := directory / "images" / name).exists():
        return listed_path
    scene, _, frame_number = Path(name).stem.partition("_frame-")
    return directory / scene / "color" / f"{int(frame_number)}.jpg"


def _measure_pair_errors_deg(matcher: Matcher, pair: Pair) -> Iterator[float]:
    """Match `pair`, and yield the pose error for each of `PERMUTATION_COUNT` permutations of the matches."""
    views = pair.first, pair.second
    images = [cv2.imdecode(np.fromfile(view.path, np.uint8), cv2.IMREAD_GRAYSCALE) for view in views]
    resized_images = [
        cv2.resize(image, view.size, interpolation=cv2.INTER_AREA) for image, view in zip(images, views, strict=True)
    ]
    matches = matcher.match(*resized_images)
    first, second = (
        (rescale_points(points, view.size, get_image_size(image)) - view.K[:2, 2]) / view.K.diagonal()[:2]
        for points, view, image in zip((matches.keyframe_points, matches.points), views, images, strict=True)
    )
    focal_px = np.mean(
        [view.K[0, 0] * view.size[0] / image.shape[1] for image, view in zip(images, views, strict=True)]
    )
    threshold = RANSAC_THRESHOLD_PX / focal_px
    for seed in range(PERMUTATION_COUNT):
        order = np.random.default_rng(seed).permutation(len(matches))
        yield _compute_pose_error_deg(first[order], second[order], threshold, pair.second_from_first)


def _compute_pose_error_deg(first: Array, second: Array, threshold: float, truth: Array) -> float:
    """Estimate the pose from the normalised image points `first` and `second` (M, 2), and compare it with `truth`.

    Return the larger of the rotation error and the translation's direction error, or inf if the estimation fails.
    """
    if len(first) < 8:
        return np.inf
    essential, inliers = cv2.findEssentialMat(first, second, np.eye(3), cv2.USAC_ACCURATE, 0.99999, threshold, 10_000)
    if essential is None:
        return np.inf
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3:] = cv2.recoverPose(essential[:3], first, second, np.eye(3), mask=inliers)[1:3]
    direction_deg = compute_direction_errors_deg(pose[None], truth[None])[0]
    return np.nanmax([compute_rotation_errors_deg(pose[None], truth[None])[0], min(direction_deg, 180 - direction_deg)])
