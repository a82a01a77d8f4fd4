"""Finds where an image was taken in a COLMAP model, such as the one that `xfeat-ros eval --colmap` writes.

As in the XFeat paper: retrieve the nearest views, match against them, and solve PnP on their points. It needs pycolmap.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from xfeat_ros import Camera, Matcher
from xfeat_ros.features.frame import Extraction
from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.global_map.registration import register_points
from xfeat_ros.io.calibration import read_calibration
from xfeat_ros.io.images import decode_image, read_image_file
from xfeat_ros.matching.retrieval import RetrievalIndex, compute_global_descriptor

RETRIEVED_VIEW_COUNT = 5  # model images that a query image is matched against
MAX_SHIFT_PX = 3.0  # between a matched keypoint and the nearest model observation
MIN_INLIERS = 30


@dataclass(frozen=True)
class View:
    extraction: Extraction
    observations: KDTree  # of pixels
    positions: np.ndarray  # (O, 3) of the observed points
    position: np.ndarray  # (3,) of the camera


class Localiser:
    def __init__(self, model_directory: Path, network: str = "small") -> None:
        self._matcher = Matcher(network=network, max_keypoints=2048, max_pixels=640 * 480)
        model = pycolmap.Reconstruction(model_directory)
        self._views = []
        self._index = RetrievalIndex()
        for image in model.images.values():
            if observed_points := [point for point in image.points2D if point.has_point3D()]:
                extraction = self._matcher.extract(
                    decode_image(read_image_file(model_directory / "images" / image.name))
                )
                pixels = (
                    np.array([point.xy for point in observed_points]) - 0.5
                )  # COLMAP puts the image's corner at the origin.
                positions = np.array([model.points3D[point.point3D_id].xyz for point in observed_points])
                self._views.append(View(extraction, KDTree(pixels), positions, image.projection_center()))
                self._index.add_descriptor(compute_global_descriptor(extraction.features.descriptors))

    def locate(self, image: np.ndarray, camera: Camera) -> tuple[np.ndarray | None, int]:
        """Return (model_from_camera (4, 4), inlier count) for `image`, or (None, 0) if localisation fails."""
        query = self._matcher.extract(image)
        global_descriptor = compute_global_descriptor(query.features.descriptors)
        views = [self._views[index] for index in self._index.find_similar(global_descriptor, RETRIEVED_VIEW_COUNT)]
        pixels, positions = map(np.concatenate, zip(*(self._match_view(view, query) for view in views), strict=True))
        camera = camera.resize(image.shape[1], image.shape[0])
        origin = views[0].position
        registration = register_points(positions - origin, camera.unproject(pixels), 1 / camera.focal_px, MIN_INLIERS)
        if registration is None:
            return None, 0
        # A point matched in several views counts once.
        if (inlier_count := len(np.unique(positions[registration.view_indices], axis=0))) < MIN_INLIERS:
            return None, 0
        return build_transform(np.eye(3), origin) @ registration.estimate.pose, inlier_count

    def _match_view(self, view: View, query: Extraction) -> tuple[np.ndarray, np.ndarray]:
        """Return 2D-3D correspondences through `view`: pixels (M, 2) in `query`, and model points (M, 3)."""
        matches = self._matcher.match(view.extraction, query)
        distances, nearest = view.observations.query(matches.keyframe_points)
        is_near = distances < MAX_SHIFT_PX
        shifts = view.observations.data[nearest[is_near]] - matches.keyframe_points[is_near]
        return matches.points[is_near] + shifts, view.positions[nearest[is_near]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the COLMAP model directory")
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--calibration", type=Path, required=True, help="of the camera that took the new images")
    parser.add_argument("--network", default="small", help="tiny, small, xfeat or a weights file")
    args = parser.parse_args()
    failure_count = 0
    try:
        localiser = Localiser(args.model, args.network)
        print("# image x y z qx qy qz qw inliers")
        for path in args.images:
            image = decode_image(read_image_file(path))
            camera = read_calibration(args.calibration, image_size=lambda size=image.shape[1::-1]: size).camera
            pose, inlier_count = localiser.locate(image, camera)
            if pose is None:
                failure_count += 1
                print(f"# {path} was not found in the model")
            else:
                print(path, *np.round([*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()], 6), inlier_count)
    except ValueError as error:
        parser.exit(1, f"{error}\n")
    return int(failure_count > 0)


if __name__ == "__main__":
    raise SystemExit(main())
