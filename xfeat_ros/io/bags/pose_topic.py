"""Reads a pose topic, specified as `BAG:TOPIC`, as the trajectory of the bag's camera."""

from dataclasses import replace
from pathlib import Path

from xfeat_ros.io.bags import topics, types
from xfeat_ros.io.bags.ground_truth import find_ground_truth
from xfeat_ros.io.bags.reader import Bag, is_bag
from xfeat_ros.io.bags.transforms import TransformTree
from xfeat_ros.io.frames import normalise_frame_id
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.utils.errors import InputError


def split_bag_topic(argument: Path) -> tuple[Path, str] | None:
    """Return (bag, topic) for `BAG:TOPIC`, (bag, "") for a bag alone, and None for any other argument."""
    bag_name, _, topic = (str(argument), "", "") if argument.exists() else str(argument).rpartition(":")
    return (Path(bag_name), topic) if bag_name and Path(bag_name).exists() and is_bag(Path(bag_name)) else None


def read_pose_topic(bag_path: Path, topic: str, options: ReadOptions) -> Trajectory:
    """Return the camera trajectory from `topic`, or from the bag's only pose topic if `topic` is empty.

    The poses are transformed to the camera frame by the bag's TF, or else by `options.body_from_camera`.
    """
    bag = Bag(bag_path)
    topic = topics.select_topic(bag, types.POSES, "pose", "BAG:TOPIC", topic, topics.list_pose_topics(bag))
    camera_frame = ""
    if topics.list_camera_topics(bag):
        image_topic = topics.select_image_topic(
            bag, options.image_topic if options.image_topic in bag.message_counts else ""
        )
        camera_frame = bag.read_first_message(image_topic).header.frame_id
    elif matches_topics := bag.list_topics([types.MATCHES]):
        camera_frame = bag.read_first_message(matches_topics[0]).header.frame_id
    tree = TransformTree(bag)
    body_frame = normalise_frame_id(getattr(bag.read_first_message(topic), "child_frame_id", ""))
    if body_frame and tree.is_connected(body_frame, normalise_frame_id(camera_frame)):
        options = replace(options, body_from_camera=None)
    elif body_frame and options.body_from_camera is None:
        raise InputError(
            f"{topic} is the pose of {body_frame}, and the TF of {bag_path} does not join that to a camera. "
            "Give --body-to-camera"
        )
    trajectory = find_ground_truth(bag, camera_frame, replace(options, ground_truth=topic), None, tree)[0]
    if trajectory is None:
        raise InputError(f"{topic} of {bag_path} contains no valid pose")
    return trajectory
