"""An image together with its features."""

from dataclasses import dataclass, field

from xfeat_ros.features.image import WorkingImage
from xfeat_ros.features.points import Features
from xfeat_ros.utils.arrays import Array


@dataclass(frozen=True)
class Extraction:
    """A working image and its features."""

    image: WorkingImage
    features: Features
    # Empty until `Extractor.describe_with_fallback` stores its result. Copies made by `replace` share the list.
    fallback_cache: list[Features] = field(default_factory=list, kw_only=True, repr=False, compare=False)


@dataclass(frozen=True)
class Frame(Extraction):
    """One of the tracker's frames, with N features."""

    index: int
    stamp_ns: int
    track_ids: Array  # (N,) uint64
    first_id: (
        int  # Keypoint i was given the id `first_id + i`. It keeps that as its track id unless it continues a track.
    )
    camera_index: int = 0  # into the rig
