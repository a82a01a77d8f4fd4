"""The node's pairing of images with right or depth images."""

import numpy as np
import pytest
from clips import make_interleaved_stamps_ms
from sensor_msgs.msg import Image

from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.ros.synchroniser import Synchroniser

pytest.importorskip("message_filters", reason="needs message_filters, which the wheels lack")


def pair_streams(stamps_ms, secondary_stamps_ms, secondary_delay_ms=0):
    """Return the index of each image's secondary image, or None, for messages that arrive in stamp order."""
    secondary_indices = []

    def record_frame(image, secondary_image=None):
        secondary_indices.append(secondary_image and int(secondary_image.header.frame_id))

    synchroniser = Synchroniser(0.02, record_frame, lambda: secondary_indices.append(None))
    arrivals = [(stamp, 0, index, stamp) for index, stamp in enumerate(stamps_ms)]
    arrivals += [(stamp + secondary_delay_ms, 1, index, stamp) for index, stamp in enumerate(secondary_stamps_ms)]
    for _, stream, index, stamp_ms in sorted(arrivals):
        header = build_header_fields(int(stamp_ms) * 10**6, str(index))
        synchroniser.add(stream, fill_message(Image(), {"header": header}))
        synchroniser.release_overdue()
    synchroniser.release_all()
    return secondary_indices


@pytest.mark.parametrize("secondary_delay_ms", [-70, 0, 70])
@pytest.mark.parametrize("seed", range(3))
def test_streams_half_a_period_apart_pair_each_image_with_the_nearest_secondary_image(seed, secondary_delay_ms):
    stamps, secondary_stamps = make_interleaved_stamps_ms(seed)
    expected = [int(abs(secondary_stamps - stamp).argmin()) for stamp in stamps]
    assert pair_streams(stamps, secondary_stamps, secondary_delay_ms) == expected


@pytest.mark.parametrize("lag_ms", [-1, 0, 1])
def test_an_image_whose_secondary_image_is_lost_is_not_paired_with_an_adjacent_one(lag_ms):
    stamps = 11 * np.arange(1, 9)
    assert pair_streams(stamps, np.delete(stamps, 4) + lag_ms) == [0, 1, 2, 3, None, 4, 5, 6]


def test_negative_stamps_are_paired():
    assert pair_streams([-66, -33, 0, 33], [-66, -33, 0, 33]) == [0, 1, 2, 3]
