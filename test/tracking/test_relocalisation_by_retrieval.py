"""The tracker's relocalisation, which shares the map's retrieval."""

import numpy as np
import pytest
from map_clips import LAP_POSES, render_lap, track_frames

from xfeat_ros import State


@pytest.mark.parametrize("index", [2, 9])
def test_the_first_frame_after_darkness_is_found_among_the_oldest_keyframes(index):
    frames = render_lap()
    dark_frame = frames[0] | {"image": 0 * frames[0]["image"]}
    results = [result for result, _ in track_frames([*frames[:36], *[dark_frame] * 20, frames[index]])]
    assert sum(result.is_keyframe for result in results[index + 8 : 36]) > 4
    assert results[-1].state is State.TRACKING and results[-1].segment == results[0].segment
    assert results[-1].pose == pytest.approx(np.linalg.solve(LAP_POSES[0], LAP_POSES[index]), abs=0.03)
