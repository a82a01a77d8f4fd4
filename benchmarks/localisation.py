"""Exports COLMAP models of the clips, and evaluates examples/localise.py against them."""

import runpy
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pycolmap
from robustness import has_required_images
from scipy.spatial.transform import Rotation

from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.io.bags.writer import BagWriter
from xfeat_ros.io.images import decode_image
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.trajectory import Trajectory

Localiser = runpy.run_path(str(Path(__file__).parents[1] / "examples/localise.py"))["Localiser"]
QUERY_INTERVAL = 6  # One frame in this many is withheld from the tracker and used as a query.


def evaluate_localisation(clip: Path) -> dict[str, float]:
    """Build a model from `clip` without the query frames, and return its statistics and the queries' median errors."""
    recording = open_recording(clip, ReadOptions())
    frames = [frame for frame in recording.frames if has_required_images(frame, recording.sensor)]
    queries = frames[QUERY_INTERVAL // 2 :: QUERY_INTERVAL]
    with tempfile.TemporaryDirectory() as directory:
        bag_path = Path(directory, "bag")
        output_directory = Path(directory, "out")
        writer = BagWriter(bag_path, None)
        for index, frame in enumerate(frames):
            if index % QUERY_INTERVAL != QUERY_INTERVAL // 2:
                writer.write_frame(frame.decompress_images(recording.sensor), recording.sensor)
        writer.close()
        command = ["xfeat-ros", "eval", bag_path, "--out", output_directory, "--colmap"]
        subprocess.run(command, check=True, capture_output=True)
        model = pycolmap.Reconstruction(output_directory / "colmap")
        localiser = Localiser(output_directory / "colmap")
    model.update_point_3d_errors()
    world_from_model = _estimate_world_from_model(model, recording.truth)
    model_poses = [localiser.locate(decode_image(query.image), query.camera.monocular)[0] for query in queries]
    poses = world_from_model @ np.array([np.full((4, 4), np.nan) if pose is None else pose for pose in model_poses])
    truth = recording.truth.interpolate(np.array([query.stamp_ns for query in queries]))
    position_errors_cm = 100 * np.linalg.norm((poses - truth)[:, :3, 3], axis=1)
    rotation_errors_deg = compute_rotation_errors_deg(poses, truth)
    return {
        "images": model.num_images(),
        "points": model.num_points3D(),
        "error_px": model.compute_mean_reprojection_error(),
        "queries": len(queries),
        "found": sum(pose is not None for pose in model_poses),
        "position_cm": np.median(np.nan_to_num(position_errors_cm, nan=np.inf)),
        "rotation_deg": np.median(np.nan_to_num(rotation_errors_deg, nan=np.inf)),
    }


def _estimate_world_from_model(model: pycolmap.Reconstruction, truth: Trajectory) -> np.ndarray:
    """Return the mean rigid transform (4, 4) from the camera poses of `model` to those of `truth`."""
    images = list(model.images.values())
    poses = np.linalg.inv([np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]]) for image in images])
    true_poses = truth.interpolate(np.array([int(Path(image.name).stem.partition("_")[2]) for image in images]))
    has_truth = np.isfinite(true_poses[:, 0, 0])
    poses = poses[has_truth]
    true_poses = true_poses[has_truth]
    world_from_model = np.eye(4)
    world_from_model[:3, :3] = Rotation.from_matrix((true_poses @ np.linalg.inv(poses))[:, :3, :3]).mean().as_matrix()
    world_from_model[:3, 3] = (true_poses - world_from_model @ poses)[:, :3, 3].mean(axis=0)
    return world_from_model
