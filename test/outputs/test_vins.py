"""VINS point clouds, checked against the layout that its estimators expect."""

from collections import defaultdict

import numpy as np
import pytest
from scenes import render_images, track_images

from xfeat_ros.evaluation import scene
from xfeat_ros.outputs import vins
from xfeat_ros.outputs.vins import VinsTracks


@pytest.fixture(scope="module")
def results():
    return track_images(render_images(scene.build_room(), [scene.compute_walk_pose(index / 30) for index in range(40)]))


def build_clouds(results, flavour="mono", rate_hz=10, tracks=None):
    tracks = tracks or VinsTracks()
    return [cloud for result in results if (cloud := tracks.update(result, flavour, rate_hz))]


@pytest.mark.parametrize(("flavour", "channel_count", "u_index"), [("mono", 5, 1), ("fusion", 9, 2)])
def test_channel_order_matches_the_estimator(results, flavour, channel_count, u_index):
    first, second = build_clouds(results, flavour)[:2]
    channels = list(second.channels.values())
    previous_points = dict(zip(first.channels["id"], first.points, strict=True))
    assert [len(channel) for channel in channels] == [vins.MAX_TRACKS] * channel_count
    assert not np.any(channels[1:u_index])
    pixels = np.transpose(channels[u_index : u_index + 2])
    velocities = np.transpose(channels[u_index + 2 : u_index + 4])
    assert np.allclose(scene.CAMERA.project(np.c_[second.points, np.ones(len(pixels))]), pixels, atol=0.01)
    is_continued = np.isin(channels[0], list(previous_points))
    displacements = second.points[is_continued] - [previous_points[track_id] for track_id in channels[0][is_continued]]
    assert np.allclose(velocities[is_continued], displacements / 0.1, atol=1e-5)
    assert abs(np.median(velocities[~is_continued], axis=0) - np.median(velocities[is_continued], axis=0)).max() < 0.1


def test_tracks_persist_over_consecutive_clouds(results):
    clouds = build_clouds(results)
    cloud_indices = defaultdict(list)
    for index, cloud in enumerate(clouds):
        for track_id in cloud.channels["id"]:
            cloud_indices[track_id].append(index)
    assert len(clouds) == 13
    assert all(indices == list(range(indices[0], indices[-1] + 1)) for indices in cloud_indices.values())
    assert sum(len(indices) >= 4 for indices in cloud_indices.values()) > 100  # VINS-Fusion optimises no shorter ones.


def test_ids_wrap_before_floats_would_round_them(results):
    tracks = VinsTracks()
    tracks._next_id = 2**24 - 5
    ids = build_clouds(results[:2], tracks=tracks)[0].channels["id"]
    assert (len(set(ids)), ids.max(), ids.min()) == (vins.MAX_TRACKS, 2**24 - 1, 0)


def test_backward_stamp_jump_restarts_the_estimator(results):
    clouds = build_clouds(results[:5] * 2)
    assert [cloud.restart for cloud in clouds] == [False, False, True, False]
    assert clouds[2].channels["id"].min() > clouds[1].channels["id"].max()
