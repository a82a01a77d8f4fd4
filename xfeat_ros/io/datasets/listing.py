"""The layout-independent description of a data set directory, and the reader of image index files."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.calibration import Calibration
from xfeat_ros.io.images import CompressedImage, decode_image, read_image_file
from xfeat_ros.io.recording import RecordedImu, SensorUnavailableError
from xfeat_ros.io.tables import IMAGE_NAME, Row, read_rows
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import get_image_size


@dataclass(frozen=True)
class ImageSequence:
    """The stamps and file paths of one camera's images. Some of the files may not exist."""

    stamps_ns: Sequence[int]
    files: Sequence[Path]

    def read_image_size(self) -> tuple[int, int]:
        """Return the (width, height) of the first image that can be decoded."""
        return get_image_size(decode_image(self.read_first_image()))

    def read_first_image(self) -> CompressedImage:
        """Return the first image that can be decoded."""
        for path in self.files:
            with suppress(InputError):
                decode_image(image := read_image_file(path))
                return image
        raise InputError(f"None of the {len(self.files)} images can be read, such as {self.files[0]}")

    def require_any_file(self) -> "ImageSequence":
        """Return self, or raise `SensorUnavailableError` if no file exists: a download may omit a listed camera."""
        if not any(path.exists() for path in self.files):
            raise SensorUnavailableError(f"None of the {len(self.files)} images exists, such as {self.files[0]}")
        return self


@dataclass(frozen=True)
class Listing:
    """The contents of a data set directory. The callables read on demand. A field is None if its data is absent."""

    images: ImageSequence
    read_calibration: Callable[[], Calibration] | None = None
    list_right_images: Callable[[], ImageSequence] | None = None
    read_stereo_camera: Callable[[], Camera] | None = None
    list_depth_images: Callable[[], ImageSequence] | None = None  # registered to `images`
    depth_unit_m: float = 0  # the layout's convention, which a calibration's depth factor overrides
    ground_truth_path: Path | None = None
    read_ground_truth: Callable[[Path], Trajectory] | None = None  # set if `read_trajectory` cannot read that path
    # Returns the camera's pose in the ground truth's body frame for the calibration in use, or None for identity.
    get_body_from_camera: Callable[[Calibration], Array | None] = lambda calibration: calibration.body_from_camera
    frame_period_ns: int = 0  # nonzero if the data set has frame indices instead of stamps
    read_imu: Callable[[], RecordedImu] | None = None
    notes: Sequence[str] = ()


def find_first_existing(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def read_index(path: Path, search_directories: Sequence[Path], unit_ns: int = 0) -> ImageSequence:
    """Return the images of the index file `path`, whose rows have a stamp in `unit_ns` (0: detect) and a file name.

    The names are resolved in the first of `search_directories` that contains any of the files.
    """
    stamps_ns, names = [], []
    for row in read_rows(path)[1]:
        names.append(parse_file_name(row, row.cells[1:]))
        stamps_ns.append(row.parse_stamp_ns(unit_ns))
    matches = (directory for directory in search_directories if any((directory / name).exists() for name in names))
    image_directory = next(matches, search_directories[0])
    return ImageSequence(stamps_ns, [image_directory / name for name in names])


def parse_file_name(row: Row, cells: Sequence[str]) -> str:
    """Return the image file name at the start of `cells`. A name with spaces spans several cells; others may follow."""
    if not (name := IMAGE_NAME.match(" ".join(cells))):
        raise row.make_error("expected a stamp and an image file name")
    return name[0].replace("\\", "/")
