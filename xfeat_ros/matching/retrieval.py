"""Place recognition: one vector for each image, and the search for the most similar ones."""

import numpy as np

from xfeat_ros.features.points import DESCRIPTOR_SIZE
from xfeat_ros.utils.arrays import Array

UPPER_TRIANGLE = np.triu_indices(DESCRIPTOR_SIZE)
GLOBAL_DESCRIPTOR_SIZE = len(UPPER_TRIANGLE[0])


def compute_global_descriptor(descriptors: Array) -> Array:
    """Return the unit vector (GLOBAL_DESCRIPTOR_SIZE,) of an image with the local `descriptors` (N, 64).

    It is the matrix square root of their second moments. The root keeps a repeated texture from dominating, and unlike
    VLAD this needs no vocabulary, which would depend on the network and on the scenes that it was trained on.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(descriptors.T @ descriptors)
    vector = ((eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T)[UPPER_TRIANGLE]
    return np.asarray(vector / max(1e-12, float(np.linalg.norm(vector))), np.float32)


class RetrievalIndex:
    """The global descriptors of K images, in the order of their insertion."""

    def __init__(self, descriptors: Array | None = None) -> None:
        self._buffer = np.empty((0, GLOBAL_DESCRIPTOR_SIZE), "f4") if descriptors is None else descriptors.astype("f4")
        self._count = len(self._buffer)

    @property
    def descriptors(self) -> Array:
        return self._buffer[: self._count]

    def add_descriptor(self, global_descriptor: Array) -> None:
        if self._count == len(self._buffer):
            self._buffer = np.pad(self._buffer, ((0, self._count // 2 + 16), (0, 0)))
        self._buffer[self._count] = global_descriptor
        self._count += 1

    def find_similar(self, global_descriptor: Array, count: int, is_allowed: Array | None = None) -> list[int]:
        """Return the indices of at most `count` images, the most similar first. `is_allowed` (K,) restricts them."""
        order = np.argsort(-(self.descriptors @ global_descriptor))
        indices: list[int] = (order if is_allowed is None else order[is_allowed[order]])[:count].tolist()
        return indices
