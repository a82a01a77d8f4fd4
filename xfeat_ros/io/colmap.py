"""Writes a sparse model in COLMAP's text format, and its points as PLY."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.utils.arrays import Array

POINTS_FILE_NAME = "points.ply"
PIXEL_CENTRE = 0.5  # COLMAP puts the image's corner at the origin.
VERTEX_DTYPE = np.dtype(
    [
        *((name, "<f4") for name in ("x", "y", "z", "nx", "ny", "nz")),
        *((name, "u1") for name in ("red", "green", "blue")),
    ]
)


@dataclass(frozen=True)
class View:
    """An image's name, its camera pose and its O observations of the model's points."""

    name: str
    world_from_camera: Array
    pixels: Array  # (O, 2)
    points: Array  # (O,) indices into the model's points


@dataclass(frozen=True)
class Model:
    camera: Camera  # a pinhole camera without distortion
    views: Sequence[View]
    positions: Array  # (P, 3)
    colours: Array  # (P, 3) uint8 RGB
    errors_px: Array  # (P,) the mean reprojection error


def write_model(output_directory: Path, model: Model) -> None:
    """Write `model` to cameras.txt, images.txt and points3D.txt in `output_directory`. All ids start at 1."""
    output_directory.mkdir(parents=True, exist_ok=True)
    camera = model.camera
    fx, fy = camera.K.diagonal()[:2]
    cx, cy = camera.K[:2, 2] + PIXEL_CENTRE
    (output_directory / "cameras.txt").write_text(f"1 PINHOLE {camera.width} {camera.height} {fx} {fy} {cx} {cy}\n")
    tracks: list[list[str]] = [[] for _ in model.positions]
    with (output_directory / "images.txt").open("w") as file:
        for image_id, view in enumerate(model.views, 1):
            camera_from_world = np.linalg.inv(view.world_from_camera)
            print(
                image_id,
                *np.roll(Rotation.from_matrix(camera_from_world[:3, :3]).as_quat(), 1),
                *camera_from_world[:3, 3],
                1,
                view.name,
                file=file,
            )
            observations = list(zip((view.pixels + PIXEL_CENTRE).tolist(), view.points.tolist(), strict=True))
            print(*(f"{x:.3f} {y:.3f} {point_index + 1}" for (x, y), point_index in observations), file=file)
            for index, (_, point_index) in enumerate(observations):
                tracks[point_index].append(f"{image_id} {index}")
    with (output_directory / "points3D.txt").open("w") as file:
        columns = model.positions.tolist(), model.colours.tolist(), model.errors_px.tolist(), tracks
        for point_id, (position, colour, error_px, track) in enumerate(zip(*columns, strict=True), 1):
            print(
                point_id,
                *(f"{coordinate:.6f}" for coordinate in position),
                *colour,
                f"{error_px:.3f}",
                *track,
                file=file,
            )


def write_points(path: Path, model: Model) -> None:
    """Write the points of `model` to `path` as binary PLY, with the zero normals that Gaussian splatting expects."""
    vertices = np.zeros(len(model.positions), VERTEX_DTYPE)
    for names, values in (("xyz", model.positions), (("red", "green", "blue"), model.colours)):
        for name, column in zip(names, values.T, strict=True):
            vertices[name] = column
    properties = [
        f"property {'float' if VERTEX_DTYPE[name].kind == 'f' else 'uchar'} {name}" for name in VERTEX_DTYPE.names or ()
    ]
    header_lines = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *properties,
        "end_header",
        "",
    ]
    path.write_bytes("\n".join(header_lines).encode() + vertices.tobytes())
