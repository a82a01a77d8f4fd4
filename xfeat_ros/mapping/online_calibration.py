"""The camera parameters that bundle adjustment estimates beyond the given calibration. They outlast a segment."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xfeat_ros.depth.measurements import OFFSET_TERM_COUNT
from xfeat_ros.utils.arrays import Array

# The terms of a stereo rig's disparity offset, in pixels, and then the readout time, in seconds.
PRIOR_SIGMAS = np.array([0.5] * OFFSET_TERM_COUNT + [0.02])
# No rig or shutter is further off. Such an estimate would come from bad input.
LIMITS = np.array([4.0] * OFFSET_TERM_COUNT + [0.07])
FORGETTING_FACTOR = 0.9  # for each keyframe, since rigs drift
# Successive adjustments share most of their observations, and those share many of their errors.
NEW_INFORMATION_FRACTION = 0.05


@dataclass(frozen=True)
class OnlineCalibration:
    parameters: Array  # in the order of `PRIOR_SIGMAS`
    information: Array

    @classmethod
    def create_prior(cls) -> "OnlineCalibration":
        return cls(0 * PRIOR_SIGMAS, np.diag(PRIOR_SIGMAS**-2))

    @property
    def offset_px(self) -> Array:
        """The terms of the offset that is added to a stereo rig's disparities."""
        return self.parameters[:-1]

    @cached_property
    def readout_s(self) -> float:
        """The time from the top row to the bottom one. It is about zero for a global shutter."""
        return float(self.parameters[-1])

    @cached_property
    def sigmas(self) -> Array:
        sigmas: Array = np.sqrt(np.linalg.inv(self.information).diagonal())
        return sigmas

    def fuse(self, parameters: Array, information: Array) -> "OnlineCalibration":
        """Return the calibration after an adjustment that gave `parameters`, with new `information`."""
        kept = FORGETTING_FACTOR * self.information + (1 - FORGETTING_FACTOR) * self.create_prior().information
        return OnlineCalibration(np.clip(parameters, -LIMITS, LIMITS), kept + NEW_INFORMATION_FRACTION * information)
