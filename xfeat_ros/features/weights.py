"""Loads the weights that the `network` setting names. The XFeat authors' files are verified by SHA-256."""

import hashlib
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from xfeat_ros.features.weights_file import MAX_BYTES, Weights, parse_weights
from xfeat_ros.utils.cache import get_cache_directory, write_cache_file
from xfeat_ros.utils.errors import InputError, XFeatError
from xfeat_ros.utils.files import read_bounded

BASE_URL = "https://github.com/verlab/accelerated_features/raw/e92685f57f8318b18725c5c8c0bd28c7fe188d9a/weights"
BUILT_IN_PATHS = {name: Path(__file__).with_name(f"{name}.npz") for name in ("tiny", "small")}
TIMEOUT_S = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteFile:
    """A downloadable weights file of the XFeat authors."""

    title: str
    name: str
    sha256: str

    @property
    def url(self) -> str:
        return f"{BASE_URL}/{self.name}"


XFEAT = RemoteFile("XFeat", "xfeat.pt", "0f5187fd7bedd26c7fe6acc9685444493a165a35ecc087b33c2db3627f3ea10b")
LIGHTERGLUE = RemoteFile(
    "LighterGlue", "xfeat-lighterglue.pt", "766102df37f11189efe5b0811d1f47c72b22629b79bfabfcfff9d2a2f84654b8"
)


def load_weights(network: str, directory: str = "") -> Weights:
    """Return the weights of `network`: tiny, small, xfeat or a path. For `directory`, see `load_authors_weights`."""
    if network == "xfeat":
        return load_authors_weights(XFEAT, directory)
    path = BUILT_IN_PATHS.get(network) or Path(network).expanduser()
    try:
        return parse_weights(read_bounded(path, MAX_BYTES), str(path))
    except OSError as error:
        raise InputError(
            f"network must be tiny, small, xfeat or a weights file, and {str(path)!r} cannot be read: {error.strerror}"
        ) from None


def load_authors_weights(remote_file: RemoteFile, directory: str = "") -> Weights:
    """Return the weights in `remote_file`, from `directory`, else `XFEAT_WEIGHTS_DIR`, else the cache or a download."""
    return Weights(remote_file.name, _read_or_download(remote_file, directory))


def _read_or_download(remote_file: RemoteFile, directory: str) -> bytes:
    if directory := directory or os.environ.get("XFEAT_WEIGHTS_DIR", ""):
        path = Path(directory).expanduser() / remote_file.name
        try:
            return _verify_checksum(read_bounded(path, MAX_BYTES), str(path), remote_file)
        except OSError as error:
            raise _build_unavailable_error(f"Cannot read {path}: {error.strerror}", remote_file) from None

    cache_path = get_cache_directory() / remote_file.name
    with suppress(OSError, XFeatError):
        return _verify_checksum(read_bounded(cache_path, MAX_BYTES), str(cache_path), remote_file)
    log.info("Downloading %s", remote_file.url)
    try:
        with urlopen(remote_file.url, timeout=TIMEOUT_S) as response:
            content = _verify_checksum(response.read(MAX_BYTES), "The download", remote_file)
    except (OSError, HTTPException) as error:
        raise _build_unavailable_error(
            f"Cannot download the {remote_file.title} weights: {error}", remote_file
        ) from None
    write_cache_file([cache_path], content)
    return content


def _verify_checksum(content: bytes, origin: str, remote_file: RemoteFile) -> bytes:
    """Return `content`. Raise `XFeatError`, which names `origin`, unless its SHA-256 is that of `remote_file`."""
    if (digest := hashlib.sha256(content).hexdigest()) != remote_file.sha256:
        raise _build_unavailable_error(
            f"{origin} is not the {remote_file.title} weights: its SHA-256 is {digest}", remote_file
        )
    return content


def _build_unavailable_error(cause: str, remote_file: RemoteFile) -> XFeatError:
    """Return an error that states `cause` and how to install `remote_file` manually."""
    return XFeatError(
        f"{cause}. Download {remote_file.url} (SHA-256 {remote_file.sha256}) and set XFEAT_WEIGHTS_DIR or the "
        "weights_dir parameter to its directory."
        + (" The networks tiny and small need no such file." if remote_file is XFEAT else "")
    )
