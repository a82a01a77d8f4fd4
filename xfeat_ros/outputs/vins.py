"""Converts feature tracks to the `sensor_msgs/PointCloud` input of the VINS-Mono and VINS-Fusion estimators."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.stamps import is_clock_continuous
from xfeat_ros.utils.tiles import select_uniformly

# The estimators have a buffer for 1,000 tracks in their window of eleven frames, which overflows if there are more.
MAX_TRACKS = 150
ID_RANGE = 1 << 24  # float32 represents every integer below this exactly.
MAX_SIGMA_PX = 1.0
MIN_BEARING_Z = 0.1  # A bearing must intersect the image plane.
PERIOD_TOLERANCE = 0.1  # A cloud may be early by this fraction of a period, since stamps jitter.
# VINS-Fusion reads all nine channels if there are more than five. The last three are for a simulator's true points.
CHANNELS = {
    "mono": ("id", "u", "v", "velocity_x", "velocity_y"),
    "fusion": ("id", "camera_id", "u", "v", "velocity_x", "velocity_y", "gx", "gy", "gz"),
}


@dataclass(frozen=True)
class VinsCloud:
    points: Array  # (T, 2) undistorted, on the plane z = 1
    channels: dict[str, Array]  # (T,) each, in the estimator's order
    restart: bool  # The estimator must be restarted before it receives this cloud.


class VinsTracks:
    """Converts one tracker's results, in order, to VINS point clouds.

    The estimators assume that a track's observations are in consecutive clouds, so a track that skips one gets a new
    id.
    """

    def __init__(self) -> None:
        self._next_id = 0
        self._needs_restart = False
        self._frame_ns: int | None = None
        self._cloud_ns: int | None = None
        self._published_tracks: dict[int, tuple[int, Array]] = {}  # (VINS id, point) in the last cloud, by track id
        self._previous_tracks = np.empty(0, np.uint64), np.empty(0)  # the previous frame's track ids and lengths

    def update(self, result: TrackResult, flavour: str, rate_hz: float) -> VinsCloud | None:
        """Return the cloud for `result` with the `CHANNELS` of `flavour`.

        Return None if no cloud is due at `rate_hz`, or if the frame has no usable tracks.
        """
        # A stamp discontinuity restarts the estimator, as in VINS's own feature trackers.
        if self._frame_ns is not None and not is_clock_continuous(result.stamp_ns, self._frame_ns):
            self._needs_restart = True
            self._cloud_ns = None
            self._published_tracks = {}
        self._frame_ns = result.stamp_ns
        if not len(result.bearings) or not result.num_inliers:
            return None
        matches = result.matches
        is_precise = matches.covariances[:, [0, 1], [0, 1]].max(axis=1) < MAX_SIGMA_PX**2
        is_in_front = np.minimum(result.bearings[:, 2], result.keyframe_bearings[:, 2]) > MIN_BEARING_Z
        usable_indices = np.flatnonzero(result.inliers & is_precise & is_in_front)
        track_ids = result.track_ids[matches.indices[usable_indices]]
        track_lengths = self._update_track_lengths(track_ids)
        period_s = np.inf if self._cloud_ns is None else (result.stamp_ns - self._cloud_ns) / 1e9
        if not len(usable_indices) or period_s * rate_hz < 1 - PERIOD_TOLERANCE:
            return None

        # Keep all tracks of the last cloud. Fill up with the longest other tracks, distributed over the image.
        is_continued = np.array([track_id in self._published_tracks for track_id in track_ids.tolist()])
        new_indices = np.flatnonzero(~is_continued)
        free_count = MAX_TRACKS - int(is_continued.sum())
        new_indices = new_indices[
            select_uniformly(matches.points[usable_indices[new_indices]], track_lengths[new_indices], free_count)
        ]
        selected = np.r_[np.flatnonzero(is_continued), new_indices]
        return self._build_cloud(result, usable_indices[selected], track_ids[selected].tolist(), period_s, flavour)

    def _update_track_lengths(self, track_ids: Array) -> Array:
        """Return the number of consecutive frames (T,) in which each of `track_ids` (T,) was usable, and store it."""
        track_lengths = np.ones(len(track_ids))
        _, current_indices, previous_indices = np.intersect1d(track_ids, self._previous_tracks[0], return_indices=True)
        track_lengths[current_indices] += self._previous_tracks[1][previous_indices]
        self._previous_tracks = track_ids, track_lengths
        return track_lengths

    def _build_cloud(
        self, result: TrackResult, match_indices: Array, track_ids: list[int], period_s: float, flavour: str
    ) -> VinsCloud:
        """Return the cloud of the matches at `match_indices`, assigning VINS ids to new tracks."""
        points, keyframe_points = (
            bearings[match_indices, :2] / bearings[match_indices, 2:]
            for bearings in (result.bearings, result.keyframe_bearings)
        )
        age_s = (result.stamp_ns - (result.keyframe_stamp_ns or 0)) / 1e9
        velocities = (points - keyframe_points) / (age_s if age_s > 0 else np.inf)
        ids = np.empty(len(match_indices))
        for index, track_id in enumerate(track_ids):
            if track_id in self._published_tracks:
                ids[index], previous_point = self._published_tracks[track_id]
                velocities[index] = (points[index] - previous_point) / period_s
            else:
                ids[index] = self._next_id
                self._next_id = (self._next_id + 1) % ID_RANGE
        self._published_tracks = dict(zip(track_ids, zip(ids, points, strict=True), strict=True))
        self._cloud_ns = result.stamp_ns
        values = dict(zip(CHANNELS["mono"], (ids, *result.matches.points[match_indices].T, *velocities.T), strict=True))
        channels = {name: values.get(name, np.zeros(len(ids))).astype(np.float32) for name in CHANNELS[flavour]}
        restart = self._needs_restart
        self._needs_restart = False
        return VinsCloud(points, channels, restart)
