"""Finds the ground truth trajectory of a bag's camera."""

from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.reader import Bag, is_bag
from xfeat_ros.io.bags.topics import list_pose_topics, select_ground_truth_topic, select_wheel_topic
from xfeat_ros.io.bags.transforms import PoseLog, TransformTree
from xfeat_ros.io.calibration import Calibration
from xfeat_ros.io.datasets.loader import apply_camera_extrinsics
from xfeat_ros.io.frames import CameraFrames, normalise_frame_id
from xfeat_ros.io.messages import build_pose_matrix, read_stamp_ns
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.io.trajectory_files import read_trajectory
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

OWN_ODOMETRY_MESSAGE_COUNT = 30  # The last of these is compared with TF, since any odometry starts at the identity.
GroundTruth = tuple[Trajectory | None, str]  # the trajectory, and a note that names its source


def find_ground_truth(
    bag: Bag, camera_frame_id: str, options: ReadOptions, calibration: Calibration | None, tree: TransformTree
) -> GroundTruth:
    """Return (camera trajectory or None, note) from the source in `options.ground_truth`.

    The source is a topic, a file, another bag, `tf[:WORLD_FRAME]` or `none`. The default is the bag's only pose topic,
    or else TF.
    """
    source = options.ground_truth
    camera_frame = normalise_frame_id(camera_frame_id)
    if source == "none":
        return None, "Ground truth: none, as set by --ground-truth none."
    wheel_topic = select_wheel_topic(bag, options) if options.wheels else ""
    if source and source not in bag.message_types and Path(source).exists():
        if is_bag(Path(source)):
            bag = Bag(Path(source))
            source = ""
            wheel_topic = ""
            tree = TransformTree(bag)
        elif not options.body_frame:
            trajectory, extrinsics_note = apply_camera_extrinsics(
                read_trajectory(Path(source)), options, calibration.body_from_camera if calibration else None
            )
            return trajectory, f"Ground truth: {Path(source).name}, {extrinsics_note}."
        else:
            return _transform_to_camera(
                read_trajectory(Path(source)), source, options.body_frame, camera_frame, tree, options, calibration
            )
    candidates = [topic for topic in list_pose_topics(bag) if topic != wheel_topic]
    if not (source or candidates) and _is_own_odometry_in_tf(bag, tree):
        return None, "Ground truth: none found other than the tracker's own odometry."
    if wheel_topic and not (source or candidates):  # A dynamic TF link would only repeat the wheel odometry.
        return None, "Ground truth: none found other than the wheel odometry."
    if source.partition(":")[0] == "tf" or not (source or candidates):
        return _read_tf_ground_truth(tree, source, camera_frame, options, calibration)

    topic = select_ground_truth_topic(bag, source, candidates)
    log = PoseLog()
    child_frame = ""
    for _, message in bag.read_intact_messages([topic]):
        log.add(message)
        child_frame = getattr(message, "child_frame_id", "")
    if (poses := log.to_trajectory()) is None:
        return None, f"Ground truth: none, as {topic} contains no valid pose."
    return _transform_to_camera(
        poses, topic, options.body_frame or normalise_frame_id(child_frame), camera_frame, tree, options, calibration
    )


def _is_own_odometry_in_tf(bag: Bag, tree: TransformTree) -> bool:
    """Return True if TF contains the poses of `/xfeat/odom`, so the tracker would be evaluated against itself."""
    for topic in (name for name in bag.list_topics([types.ODOMETRY]) if name.endswith("xfeat/odom")):
        for _, message in deque(islice(bag.read_intact_messages([topic]), OWN_ODOMETRY_MESSAGE_COUNT), 1):
            header = message.header
            pose = message.pose.pose
            with suppress(ValueError):
                transform = tree.lookup_transform(
                    normalise_frame_id(header.frame_id),
                    normalise_frame_id(message.child_frame_id),
                    read_stamp_ns(header.stamp),
                )
                if np.allclose(transform, build_pose_matrix(pose.position, pose.orientation), 0, 1e-9):
                    return True
    return False


def _read_tf_ground_truth(
    tree: TransformTree, source: str, camera_frame: str, options: ReadOptions, calibration: Calibration | None
) -> GroundTruth:
    """Return the ground truth from TF, in the world frame that `source` names, or else in the tree's root frame."""
    body_frame = options.body_frame or camera_frame
    world_frame = normalise_frame_id(source.partition(":")[2]) or tree.list_ancestors(body_frame)[-1]
    if not tree.is_connected(world_frame, body_frame) or not len(
        stamps_ns := tree.get_dynamic_stamps_ns(world_frame, body_frame)
    ):
        if source:
            raise InputError(
                f"TF has no moving link from {world_frame} to {body_frame}. Set --body-frame to a moving frame"
            )
        return None, "Ground truth: none found."
    poses = _select_finite_poses(stamps_ns, tree.lookup_transforms(world_frame, body_frame, stamps_ns))
    return _transform_to_camera(poses, f"TF from {world_frame}", body_frame, camera_frame, tree, options, calibration)


def _transform_to_camera(
    poses: Trajectory,
    origin: str,
    body_frame: str,
    camera_frame: str,
    tree: TransformTree,
    options: ReadOptions,
    calibration: Calibration | None,
) -> GroundTruth:
    """Return the body trajectory `poses` transformed to the camera, with a note that names `origin`, its source.

    `body_frame` is empty if the poses do not name their frame.
    """
    has_calibrated_extrinsics = calibration is not None and calibration.body_from_camera is not None
    if not body_frame and not has_calibrated_extrinsics:
        body_frame = "base_link" if tree.is_connected("base_link", camera_frame) else tree.find_rigid_root(camera_frame)
    if options.body_from_camera is None and body_frame and tree.is_connected(body_frame, camera_frame):
        body_from_camera = (
            tree.lookup_transforms(body_frame, camera_frame, poses.stamps_ns)
            @ CameraFrames(tree.lookup_transform, options.optical_frame).image_from_optical
        )
        trajectory = _select_finite_poses(poses.stamps_ns, poses.poses @ body_from_camera)
        extrinsics_note = (
            "taken as the camera's optical frame"
            if body_frame == camera_frame
            else f"moved from {body_frame} to {camera_frame} by TF"
        )
    elif options.body_from_camera is not None or has_calibrated_extrinsics:
        trajectory, extrinsics_note = apply_camera_extrinsics(
            poses, options, calibration.body_from_camera if calibration else None
        )
    else:
        raise InputError(
            f"{origin} is the pose of {body_frame}, and TF does not join that to the camera's frame {camera_frame!r}. "
            "Give --body-to-camera, --body-frame or --ground-truth none"
        )
    return trajectory, f"Ground truth: {origin}, {extrinsics_note}."


def _select_finite_poses(stamps_ns: Array, poses: Array) -> Trajectory:
    """Return the trajectory of the finite `poses` (N, 4, 4). Raise `InputError` if there are none."""
    if not (is_finite := np.isfinite(poses).all(axis=(1, 2))).any():
        raise InputError("The TF links required for ground truth have no common time range. Give --ground-truth none")
    return Trajectory(stamps_ns[is_finite], poses[is_finite])
