"""Accumulates a run's keyframes and landmarks, which the local map discards over time, into COLMAP models."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.rolling_shutter import compensate_rolling_shutter
from xfeat_ros.geometry.se3 import scale_translation
from xfeat_ros.io.colmap import POINTS_FILE_NAME, Model, View, write_model, write_points
from xfeat_ros.mapping.snapshot import KeyframeSnapshot, MapSnapshot
from xfeat_ros.outputs.undistortion import build_pinhole_camera, undistort_image
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.contrast import to_8_bits

MAX_ERROR_PX = 4.0  # of an observation, as in COLMAP's own mapper
MIN_VIEWS = 2


@dataclass(frozen=True)
class _Keyframe:
    """A keyframe that has left the local map, with its O observations in the undistorted image."""

    name: str
    snapshot: KeyframeSnapshot  # the last one before it left the local map
    pixels: Array  # (O, 2)
    colours: Array  # (O, 3) RGB


@dataclass
class _Map:
    camera: Camera
    pinhole: Camera
    metres_per_unit: float | None = None
    # (image file name, image, latest snapshot) of the keyframes in the local map, by frame index
    active: dict[int, tuple[str, Array, KeyframeSnapshot]] = field(default_factory=dict)
    finished: list[_Keyframe] = field(default_factory=list)
    inserted_poses: dict[int, Array] = field(default_factory=dict)  # just after the insertion, by frame index


class Reconstruction:
    """Builds one COLMAP model per local map, as maps are not connected. Images are written once their pose is final."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._maps = list[_Map]()

    def add_keyframe(self, image: Array, result: TrackResult, snapshot: MapSnapshot) -> None:
        """Add the keyframe `result` and its `image`. `snapshot` is the local map just after it was inserted."""
        snapshots = {keyframe.frame_index: keyframe for keyframe in snapshot.keyframes}
        if len(snapshots) == 1 or not self._maps:
            self._finish_map()
            self._maps.append(_Map(snapshot.camera, build_pinhole_camera(snapshot.camera)))
        current_map = self._maps[-1]
        current_map.metres_per_unit = snapshot.metres_per_unit
        for index, (name, keyframe_image, previous) in list(current_map.active.items()):
            if (latest := snapshots.get(index)) is None:
                self._finish_keyframe(current_map, index)
            else:  # Keep the original observations: the local map drops those of landmarks that leave it.
                observations = {key: getattr(previous, key) for key in ("observed_ids", "observed_rays", "row_times")}
                current_map.active[index] = name, keyframe_image, replace(latest, **observations)
        current_map.inserted_poses[result.frame_index] = snapshots[result.frame_index].odom_from_camera
        name = f"{result.frame_index:06d}_{result.stamp_ns}.jpg"
        current_map.active[result.frame_index] = name, to_8_bits(image), snapshots[result.frame_index]

    def write(self, corrected_poses: Mapping[int, Array] = {}) -> str:
        """Write the models, the largest first, and return a summary, or "" if there is no model.

        `corrected_poses` (4, 4), by frame index, move keyframes from where they were just after their insertion.
        """
        self._finish_map()
        maps = (_correct_map(source_map, corrected_poses) for source_map in self._maps)
        models = sorted(filter(None, map(_build_model, maps)), key=lambda model: -len(model.views))
        used_names = {view.name for model in models for view in model.views}
        for path in (file for file in self._output_directory.glob("images/*") if file.name not in used_names):
            path.unlink()
        if not models:
            shutil.rmtree(self._output_directory, ignore_errors=True)
            return ""
        for index, model in enumerate(models):
            write_model(self._output_directory / "sparse" / str(index), model)
        shutil.copytree(self._output_directory / "sparse" / "0", self._output_directory, dirs_exist_ok=True)
        largest = models[0]
        write_points(self._output_directory / POINTS_FILE_NAME, largest)
        return (
            f"COLMAP model: {len(largest.views)} images and {len(largest.positions)} points, with a mean reprojection "
            f"error of {largest.errors_px.mean():.2f} px."
            + f" Other segments gave {len(models) - 1} more."
            * (len(models) > 1)
        )

    def _finish_map(self) -> None:
        for current_map in self._maps[-1:]:
            for index in list(current_map.active):
                self._finish_keyframe(current_map, index)

    def _finish_keyframe(self, current_map: _Map, index: int) -> None:
        """Write the undistorted image of the keyframe with frame index `index`, and move it to `finished`."""
        name, image, snapshot = current_map.active.pop(index)
        pinhole = current_map.pinhole
        image = undistort_image(image, current_map.camera, pinhole, snapshot.readout_rotation)
        (self._output_directory / "images").mkdir(parents=True, exist_ok=True)
        (self._output_directory / "images" / name).write_bytes(
            cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 97])[1].tobytes()
        )
        pixels = pinhole.project(
            compensate_rolling_shutter(snapshot.observed_rays, snapshot.row_times, snapshot.readout_rotation)
        )
        pixels[~((pixels >= 0) & (pixels <= (pinhole.width - 1, pinhole.height - 1))).all(axis=1)] = np.nan
        x, y = np.rint(np.nan_to_num(pixels)).astype(int).T
        colours = image[y, x, 2::-1] if image.ndim == 3 else np.repeat(image[y, x, None], 3, axis=1)
        current_map.finished.append(_Keyframe(name, snapshot, pixels, colours))


def _correct_map(source_map: _Map, corrected_poses: Mapping[int, Array]) -> _Map:
    """Return `source_map` with each keyframe, and the landmarks that it hosts, moved as the nearest corrected one."""
    indices = np.array([index for index in source_map.inserted_poses if index in corrected_poses])
    if not (len(indices) and source_map.metres_per_unit):
        return source_map
    keyframes = []
    for keyframe in source_map.finished:
        snapshot = keyframe.snapshot
        nearest = indices[np.abs(indices - snapshot.frame_index).argmin()]
        corrected_pose = scale_translation(1 / source_map.metres_per_unit, corrected_poses[nearest])
        correction = corrected_pose @ np.linalg.inv(source_map.inserted_poses[nearest])
        positions = snapshot.hosted_positions @ correction[:3, :3].T + correction[:3, 3]
        snapshot = replace(
            snapshot, odom_from_camera=correction @ snapshot.odom_from_camera, hosted_positions=positions
        )
        keyframes.append(replace(keyframe, snapshot=snapshot))
    return replace(source_map, finished=keyframes)


def _build_model(source_map: _Map) -> Model | None:
    """Return the COLMAP model of `source_map`, or None if no landmark has `MIN_VIEWS` inlier observations."""
    keyframes = sorted(source_map.finished, key=lambda keyframe: keyframe.snapshot.frame_index)
    scale = source_map.metres_per_unit or 1.0
    landmark_ids = np.concatenate([keyframe.snapshot.hosted_ids for keyframe in keyframes])  # ascending
    if not len(landmark_ids):
        return None
    positions = np.concatenate([keyframe.snapshot.hosted_positions for keyframe in keyframes])
    views = []
    view_counts = np.zeros(len(landmark_ids), int)
    errors_px = np.zeros(len(landmark_ids))
    colours = np.zeros((len(landmark_ids), 3))
    for keyframe in keyframes:
        pose = keyframe.snapshot.odom_from_camera
        point_indices = np.searchsorted(landmark_ids, keyframe.snapshot.observed_ids).clip(max=len(landmark_ids) - 1)
        residuals_px = np.linalg.norm(
            source_map.pinhole.project((positions[point_indices] - pose[:3, 3]) @ pose[:3, :3]) - keyframe.pixels,
            axis=1,
        )
        inliers = np.flatnonzero(
            (landmark_ids[point_indices] == keyframe.snapshot.observed_ids) & (residuals_px < MAX_ERROR_PX)
        )
        point_indices, first_indices = np.unique(point_indices[inliers], return_index=True)
        view_counts[point_indices] += 1
        errors_px[point_indices] += residuals_px[inliers[first_indices]]
        colours[point_indices] += keyframe.colours[inliers[first_indices]]
        views.append(
            View(
                keyframe.name,
                scale_translation(scale, pose),
                keyframe.pixels[inliers[first_indices]],
                point_indices,
            )
        )
    if not (is_kept := view_counts >= MIN_VIEWS).any():
        return None
    new_indices = np.cumsum(is_kept) - 1
    view_counts = view_counts[is_kept]
    views = [
        replace(view, pixels=view.pixels[is_kept[view.points]], points=new_indices[view.points[is_kept[view.points]]])
        for view in views
    ]
    mean_colours = np.rint(colours[is_kept] / view_counts[:, None]).astype(np.uint8)
    return Model(source_map.pinhole, views, scale * positions[is_kept], mean_colours, errors_px[is_kept] / view_counts)
