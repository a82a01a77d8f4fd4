"""Reads a bag as one message stream, whether it is a directory or a file, split, compressed or damaged."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rosbags import rosbag1, rosbag2

from xfeat_ros.io.bags.decompression import decompress_chunk, zstd
from xfeat_ros.io.bags.realsense_messages import convert_message, get_standard_type
from xfeat_ros.io.bags.recovery import RECOVERY_READERS, Record, check_signature
from xfeat_ros.io.bags.types import IMAGE, get_ros1_typestore, get_ros2_typestore
from xfeat_ros.io.images import sort_naturally
from xfeat_ros.io.yaml_files import read_mapping
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.files import WorkDirectory, create_scratch_directory

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
COPY_BLOCK_BYTES = 1 << 16
# A compressed file is decompressed to disk. Typical ratios are under 10 for camera images, and tens for rendered ones.
MAX_COMPRESSION_RATIO = 200
MIN_SIZE_LIMIT_BYTES = 32 << 20
REALSENSE_EXTRA_BYTES = 4  # The RealSense SDK appends the depth unit to each image's data.

# Corrupt data makes the parsers raise arbitrary exception types, so this module catches `Exception` where it reads.


def is_bag(path: Path) -> bool:
    if path.is_dir():
        return (
            any(_get_storage_suffix(child) in (".mcap", ".db3") for child in path.iterdir())
            or (path / "metadata.yaml").exists()
        )
    return _get_storage_suffix(path) in RECOVERY_READERS


class Bag:
    """A ROS 1 or ROS 2 bag. `message_counts` and `message_types` are keyed by topic."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.message_counts: Counter[str] = Counter()
        self.message_types: dict[str, str] = {}
        self._scratch: WorkDirectory | None = None
        self._file_paths: list[Path] = []
        self._corruption_error = ""  # set if the last file is corrupt; it is then read without its index
        self._missing_file_error = ""
        self._first_messages: dict[str, Any] = {}
        for file_path in _list_storage_files(path):
            self._add_file(file_path)
            if self._corruption_error or self._missing_file_error:
                break
        if not self.message_counts:
            raise InputError(self.integrity_error or f"{path} contains no messages")

    @property
    def integrity_error(self) -> str:
        """The error message for a missing or corrupt file that was detected on opening, or ""."""
        return self._missing_file_error or self._corruption_error

    def list_topics(self, message_types: Collection[str]) -> list[str]:
        """Return the sorted names of the non-empty topics whose type is in `message_types`."""
        return sorted(
            topic
            for topic, message_type in self.message_types.items()
            if message_type in message_types and self.message_counts[topic]
        )

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Yield (topic, message) for `topics` in bag order. Raise `InputError` at corrupt data or a missing file."""
        for file_path in self._file_paths:
            needs_recovery = self._corruption_error and file_path == self._file_paths[-1]
            try:
                for topic, message_type, data in (
                    _recover_records(file_path) if needs_recovery else _read_indexed_records(file_path, topics)
                ):
                    if topic in topics:
                        yield (
                            topic,
                            convert_message(topic, message_type, _deserialise_message(file_path, message_type, data)),
                        )
            except Exception as error:
                raise InputError(_format_corruption_error(file_path, error)) from None
        if self.integrity_error:
            raise InputError(self.integrity_error)

    def read_first_message(self, topic: str) -> Any:
        """Return the first message on `topic`, which is cached."""
        if topic not in self._first_messages:
            for _, message in self.read_messages([topic]):
                return self._first_messages.setdefault(topic, message)
            raise InputError(f"{self.path} lists messages on {topic}, but none can be read")
        return self._first_messages[topic]

    def read_intact_messages(self, topics: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Yield as `read_messages` does, but stop silently at corrupt data, which the main pass reports later."""
        with suppress(InputError):
            yield from self.read_messages(topics)

    def _add_file(self, file_path: Path) -> None:
        """Add one storage file's topics and message counts, or record that it is missing or corrupt."""
        if not file_path.is_file():
            self._missing_file_error = f"The bag is damaged: {file_path} is missing"
            return
        if file_path.suffix == ".zstd":
            file_path = self._decompress_file(file_path)
        self._file_paths.append(file_path)
        try:
            with _create_reader(file_path) as reader:
                topic_entries = [
                    (connection.topic, connection.msgtype, connection.msgcount) for connection in reader.connections
                ]
        except Exception as error:
            self._corruption_error = _format_corruption_error(file_path, error)
        if self._corruption_error:
            topic_entries = [
                (*key, count) for key, count in Counter(record[:2] for record in _recover_records(file_path)).items()
            ]
        for topic, message_type, count in topic_entries:
            self.message_types[topic] = get_standard_type(topic, message_type)
            self.message_counts[topic] += count
        self.message_counts = +self.message_counts

    def _decompress_file(self, file_path: Path) -> Path:
        """Decompress a `.zstd` file into the scratch directory, and return the new path."""
        self._scratch = self._scratch or create_scratch_directory()
        decompressed_path = self._scratch.path / file_path.stem
        max_bytes = max(MIN_SIZE_LIMIT_BYTES, MAX_COMPRESSION_RATIO * file_path.stat().st_size)
        try:
            with zstd.open(file_path) as source, decompressed_path.open("wb") as target:
                while block := source.read1(COPY_BLOCK_BYTES):
                    if target.tell() > max_bytes:
                        raise InputError(
                            f"{file_path} decompresses to more than the limit of {MAX_COMPRESSION_RATIO} times its "
                            "size. If it is a valid recording, decompress it with `zstd -d` and pass the resulting file"
                        )
                    target.write(block)
        except (EOFError, zstd.ZstdError) as error:
            self._corruption_error = _format_corruption_error(file_path, error)
        return decompressed_path


def _get_storage_suffix(path: Path) -> str:
    """Return the file extension, ignoring a trailing `.zstd`."""
    return Path(path.name.removesuffix(".zstd")).suffix


def _list_storage_files(path: Path) -> list[Path]:
    """Return the storage files of the bag at `path`, in recording order."""
    if not path.is_dir():
        return [path]
    # A recorder that crashed has left no metadata.yaml, or an empty one.
    with suppress(InputError, KeyError, TypeError):
        names = read_mapping(path / "metadata.yaml")["rosbag2_bagfile_information"]["relative_file_paths"]
        return [path / Path(name).name for name in names]
    files = (
        child
        for child in path.iterdir()
        if _get_storage_suffix(child) in (".mcap", ".db3") and not child.name.startswith(".")
    )
    return sort_naturally(files)


def _create_reader(file_path: Path) -> Any:
    check_signature(file_path)
    return rosbag1.Reader(file_path) if file_path.suffix == ".bag" else rosbag2.Reader(file_path)


def _read_indexed_records(file_path: Path, topics: Collection[str]) -> Iterator[Record]:
    """Yield the records on `topics`, using the file's index."""
    with _create_reader(file_path) as reader:
        if connections := [connection for connection in reader.connections if connection.topic in topics]:
            for connection, _, data in reader.messages(connections):
                yield connection.topic, connection.msgtype, data


def _recover_records(file_path: Path) -> Iterator[Record]:
    """Yield all records before the first corrupt one, without using the index."""
    with suppress(Exception):
        yield from RECOVERY_READERS[file_path.suffix](file_path)


def _deserialise_message(file_path: Path, message_type: str, data: bytes) -> Any:
    if file_path.suffix == ".bag":
        if message_type == IMAGE:
            with suppress(Exception):
                return get_ros1_typestore().deserialize_ros1(memoryview(data)[:-REALSENSE_EXTRA_BYTES], message_type)
        return get_ros1_typestore().deserialize_ros1(data, message_type)
    return get_ros2_typestore().deserialize_cdr(
        decompress_chunk("zstd", data) if data[:4] == ZSTD_MAGIC else data, message_type
    )


def _format_corruption_error(file_path: Path, error: Exception) -> str:
    cause = str(error).rstrip(".") or type(error).__name__
    return f"The bag is damaged: {file_path.name} is truncated or corrupt ({cause})"
