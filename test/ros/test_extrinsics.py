"""TF lookups in the node."""

import pytest
from geometry_msgs.msg import TransformStamped

from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.extrinsics import ExtrinsicsLookup
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.utils.errors import InputError


def test_a_moving_link_is_looked_up_at_the_stamp_although_the_executor_does_not_take_tf(rig):
    tf2_ros = pytest.importorskip("tf2_ros", reason="needs tf2, which the wheels lack")
    frames = ExtrinsicsLookup(rig, NodeConfig(sensor="stereo")).frames
    broadcaster = tf2_ros.TransformBroadcaster(rig)
    rig.wait_until(broadcaster.pub_tf.get_subscription_count)
    for second in (1, 2):
        transform = {"translation": {"x": float(second)}}
        fields = {"header": build_header_fields(second * 10**9, "mast"), "child_frame_id": "head"}
        broadcaster.sendTransform(fill_message(TransformStamped(), fields | {"transform": transform}))

    def is_interpolated():
        try:
            return frames.lookup_frame_from_camera("mast", "head", 1_500_000_000)[0, 3] == pytest.approx(1.5)
        except InputError:
            return False

    rig.wait_until(is_interpolated)
