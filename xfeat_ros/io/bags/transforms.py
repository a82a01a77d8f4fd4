"""Collects trajectories and the TF tree from a bag's messages."""

from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.frames import normalise_frame_id
from xfeat_ros.io.messages import read_stamp_ns
from xfeat_ros.io.trajectory import UNIT_TOLERANCE, Trajectory, build_poses, compute_relative_poses
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError


class PoseLog:
    """Accumulates stamped poses in arrival order, at 64 bytes per pose."""

    def __init__(self) -> None:
        self._stamps_ns = array("q")
        self._values = array("d")

    def add(self, message: Any) -> None:
        """Append the pose of `message`, whose type is one of `types.POSES`."""
        if hasattr(message, "transform"):
            position, orientation = message.transform.translation, message.transform.rotation
        else:
            pose = getattr(message.pose, "pose", message.pose)
            position, orientation = pose.position, pose.orientation
        self._stamps_ns.append(read_stamp_ns(message.header.stamp))
        self._values.extend(
            (position.x, position.y, position.z, orientation.x, orientation.y, orientation.z, orientation.w)
        )

    def to_trajectory(self) -> Trajectory | None:
        """Return the valid poses, or None if there are none.

        Motion capture systems publish zeros or NaNs when they lose tracking, and those poses are dropped.
        """
        values = np.array(self._values).reshape(-1, 7)
        valid = np.isfinite(values).all(axis=1) & (abs(np.linalg.norm(values[:, 3:], axis=1) - 1) < UNIT_TOLERANCE)
        if not valid.any():
            return None
        return Trajectory.from_poses(
            np.array(self._stamps_ns)[valid], build_poses(values[valid, :3], values[valid, 3:])
        )


class TransformTree:
    """All TF transforms of a bag. A link whose transform never changes is static, and valid at any time."""

    def __init__(self, bag: Bag) -> None:
        self._parents: dict[str, str] = {}
        logs: dict[str, PoseLog] = defaultdict(PoseLog)
        for _, message in bag.read_intact_messages(bag.list_topics(types.TRANSFORMS)):
            for transform in message.transforms:
                child = normalise_frame_id(transform.child_frame_id)
                parent = normalise_frame_id(transform.header.frame_id)
                if self._parents.setdefault(child, parent) == parent:
                    logs[child].add(transform)
        self._links = {child: link for child, log in logs.items() if (link := log.to_trajectory())}
        self._dynamic_frames = {child for child, link in self._links.items() if np.ptp(link.poses, axis=0).any()}

    def list_ancestors(self, frame: str) -> list[str]:
        """Return `frame`, its parent, and so on up to the root."""
        frames = [frame]
        while frames[-1] in self._links and self._parents[frames[-1]] not in frames:
            frames.append(self._parents[frames[-1]])
        return frames

    def is_connected(self, first_frame: str, second_frame: str) -> bool:
        return self.list_ancestors(first_frame)[-1] == self.list_ancestors(second_frame)[-1]

    def find_rigid_root(self, frame: str) -> str:
        """Return the highest ancestor of `frame` that is connected to it by static links only."""
        *non_root_frames, root = self.list_ancestors(frame)
        return next((ancestor for ancestor in non_root_frames if ancestor in self._dynamic_frames), root)

    def get_dynamic_stamps_ns(self, target: str, source: str) -> Array:
        """Return the stamps (N,) of the dynamic link with the most samples between two frames; empty if none."""
        path_frames = sorted(set(self.list_ancestors(target)) ^ set(self.list_ancestors(source)))
        link_stamps_ns = [self._links[frame].stamps_ns for frame in path_frames if frame in self._dynamic_frames]
        return max(link_stamps_ns, key=len, default=np.empty(0, np.int64))

    def lookup_transforms(self, target: str, source: str, stamps_ns: Array) -> Array:
        """Return target_from_source (N, 4, 4) at `stamps_ns` for two connected frames; NaN where a link is unknown."""
        poses: Array = np.tile(np.eye(4), (len(stamps_ns), 1, 1))
        source_ancestors = self.list_ancestors(source)
        target_ancestors = self.list_ancestors(target)
        for frame in (ancestor for ancestor in source_ancestors if ancestor not in target_ancestors):
            poses = self._interpolate_link(frame, stamps_ns) @ poses
        for frame in (ancestor for ancestor in reversed(target_ancestors) if ancestor not in source_ancestors):
            poses = compute_relative_poses(self._interpolate_link(frame, stamps_ns), poses)
        return poses

    def lookup_transform(self, target: str, source: str, stamp_ns: int) -> Array:
        """Return target_from_source (4, 4) at `stamp_ns` or else, as in the node, the latest earlier transform."""
        if self.is_connected(target, source):
            link_stamps_ns = self.get_dynamic_stamps_ns(target, source)
            for query_ns in (stamp_ns, *link_stamps_ns[link_stamps_ns < stamp_ns][-1:]):
                if np.isfinite(pose := self.lookup_transforms(target, source, np.array([query_ns]))[0]).all():
                    return np.asarray(pose)
        raise InputError(f"TF does not join {target!r} to the image's frame {source!r}")

    def _interpolate_link(self, frame: str, stamps_ns: Array) -> Array:
        """Return parent_from_frame (N, 4, 4) at `stamps_ns`."""
        link = self._links[frame]
        return (
            link.interpolate(stamps_ns)
            if frame in self._dynamic_frames
            else np.tile(link.poses[0], (len(stamps_ns), 1, 1))
        )
