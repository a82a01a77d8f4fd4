"""A visual-odometry front-end on XFeat's learned features.

Importing `xfeat_ros.msg` executes this file, so the public names are imported lazily.
"""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xfeat_ros.geometry.camera import Camera
    from xfeat_ros.global_map.global_map import GlobalMap
    from xfeat_ros.inertial.imu import Imu
    from xfeat_ros.matching.matcher import Matcher
    from xfeat_ros.tracking.reasons import Reason
    from xfeat_ros.tracking.result import State, TrackResult
    from xfeat_ros.tracking.tracker import Tracker
    from xfeat_ros.utils.config import TrackerConfig
    from xfeat_ros.utils.errors import InputError, XFeatError

# In a checkout, the generated messages are in a second `xfeat_ros` directory on `sys.path`.
__path__ = extend_path(__path__, __name__)
__all__ = [
    "Camera",
    "GlobalMap",
    "Imu",
    "InputError",
    "Matcher",
    "Reason",
    "State",
    "TrackResult",
    "Tracker",
    "TrackerConfig",
    "XFeatError",
]

_MODULES = {
    "Camera": "geometry.camera",
    "GlobalMap": "global_map.global_map",
    "Imu": "inertial.imu",
    "InputError": "utils.errors",
    "Matcher": "matching.matcher",
    "Reason": "tracking.reasons",
    "State": "tracking.result",
    "TrackResult": "tracking.result",
    "Tracker": "tracking.tracker",
    "TrackerConfig": "utils.config",
    "XFeatError": "utils.errors",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
