"""Reads a damaged bag file up to its first corrupt record. `rosbags` needs the trailing index, which is lost first.

Each reader yields (topic, message type, serialised message), and stops or raises at the end of the valid data. MCAP and
SQLite have libraries that read without an index. For ROS 1 bags there is none outside ROS 1.
"""

import io
import os
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.records import Channel, Chunk, McapRecord, Message, Schema
from mcap.stream_reader import MAGIC_SIZE

from xfeat_ros.io.bags.decompression import decompress_chunk

Record = tuple[str, str, bytes]
SIGNATURES = {".mcap": b"\x89MCAP0\r\n", ".db3": b"SQLite format 3\0", ".bag": b"#ROSBAG V2.0\n"}
MCAP_RECORD_PREFIX = struct.Struct("<BQ")  # opcode and content length
MCAP_RECORD_TYPES: dict[int, type[Schema | Channel | Chunk]] = {
    Opcode.SCHEMA: Schema,
    Opcode.CHANNEL: Channel,
    Opcode.CHUNK: Chunk,
}
ROS1_MESSAGE, ROS1_CHUNK, ROS1_CONNECTION = b"\x02", b"\x05", b"\x07"


def check_signature(path: Path) -> None:
    """Raise `ValueError` unless the file starts with its format's signature.

    This is faster than a parser, which may scan the whole file before it fails.
    """
    expected = SIGNATURES.get(path.suffix, b"")
    with path.open("rb") as file:
        if file.read(len(expected)) != expected:
            raise ValueError(f"it does not start with the signature of a {path.suffix} file")


def _recover_mcap(path: Path) -> Iterator[Record]:
    schema_names: dict[int, str] = {}
    channels: dict[int, tuple[str, str]] = {}
    for record in _iterate_mcap_file(path):
        if isinstance(record, Schema):
            schema_names[record.id] = record.name
        elif isinstance(record, Channel):
            channels[record.id] = record.topic, schema_names.get(record.schema_id, "")
        elif isinstance(record, Message):
            yield *channels[record.channel_id], record.data


def _iterate_mcap_file(path: Path) -> Iterator[McapRecord]:
    """Yield the file's MCAP records, with each chunk replaced by the records in it.

    Chunks are decompressed here, because the `mcap` library has no size limit and discards a truncated chunk.
    """
    check_signature(path)
    with path.open("rb") as file:
        file.seek(MAGIC_SIZE)
        for record in _read_mcap_records(file):
            if isinstance(record, Chunk):
                yield from _read_mcap_records(_decompress_to_stream(record.compression, record.data))
            else:
                yield record


def _read_mcap_records(file: IO[bytes]) -> Iterator[McapRecord]:
    """Yield records up to the first invalid one. `StreamReader` would skip zero-filled space nine bytes at a time."""
    while _count_remaining_bytes(file) >= MCAP_RECORD_PREFIX.size:
        opcode, length = MCAP_RECORD_PREFIX.unpack(file.read(MCAP_RECORD_PREFIX.size))
        is_truncated = length > _count_remaining_bytes(file)
        if opcode in (0, Opcode.FOOTER) or (is_truncated and opcode != Opcode.CHUNK):
            return
        end = file.tell() + min(length, _count_remaining_bytes(file))
        stream = ReadDataStream(file)
        if opcode == Opcode.MESSAGE:
            yield Message.read(stream, length)
        elif opcode in MCAP_RECORD_TYPES:
            yield MCAP_RECORD_TYPES[opcode].read(stream)
        file.seek(end)


def _recover_ros1(path: Path) -> Iterator[Record]:
    connections: dict[bytes, tuple[str, str]] = {}
    check_signature(path)
    with path.open("rb") as file:
        file.readline()
        for header, data in _read_ros1_records(file):
            if header[b"op"] == ROS1_CONNECTION:
                message_type = _parse_ros1_fields(data)[b"type"].decode().replace("/", "/msg/")
                connections[header[b"conn"]] = header[b"topic"].decode(), message_type
            elif header[b"op"] == ROS1_MESSAGE:
                yield *connections[header[b"conn"]], data


def _read_ros1_records(file: IO[bytes]) -> Iterator[tuple[dict[bytes, bytes], bytes]]:
    """Yield (header fields, data) for each ROS 1 record, including those inside chunks."""
    while _count_remaining_bytes(file):
        header = _parse_ros1_fields(_read_length_prefixed(file))
        if header[b"op"] == ROS1_CHUNK:
            yield from _read_ros1_records(
                _decompress_to_stream(
                    header[b"compression"].decode(), _read_length_prefixed(file, allow_truncated=True)
                )
            )
        else:
            yield header, _read_length_prefixed(file)


def _parse_ros1_fields(content: bytes) -> dict[bytes, bytes]:
    stream = io.BytesIO(content)
    fields = {}
    while _count_remaining_bytes(stream):
        name, _, value = _read_length_prefixed(stream).partition(b"=")
        fields[name] = value
    return fields


def _recover_sqlite(path: Path) -> Iterator[Record]:
    with closing(
        sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True, check_same_thread=False)
    ) as database:
        database.execute("PRAGMA writable_schema = ON")  # Lets SQLite read a file shorter than its header declares.
        topics = {
            topic_id: (name, message_type)
            for topic_id, name, message_type in database.execute("SELECT id, name, type FROM topics")
        }
        # One row per query: a cursor reads ahead, so an error in the next row would discard the last valid one.
        query = "SELECT id, topic_id, data FROM messages WHERE id > ? ORDER BY id LIMIT 1"
        last_id = -1
        while row := database.execute(query, (last_id,)).fetchone():
            last_id, topic_id, data = row
            yield *topics[topic_id], data


def _count_remaining_bytes(file: IO[bytes]) -> int:
    position = file.tell()
    end = file.seek(0, os.SEEK_END)
    return end - file.seek(position)


def _read_length_prefixed(file: IO[bytes], allow_truncated: bool = False) -> bytes:
    """Read a uint32 length and return that many bytes. With `allow_truncated`, fewer bytes are not an error."""
    (size,) = struct.unpack("<I", file.read(4))
    remaining_bytes = _count_remaining_bytes(file)
    if not allow_truncated and size > remaining_bytes:
        raise EOFError(f"a record of {size} bytes is truncated to {remaining_bytes} bytes")
    return file.read(min(size, remaining_bytes))


def _decompress_to_stream(compression: str, content: bytes) -> IO[bytes]:
    return io.BytesIO(decompress_chunk(compression, content, allow_truncated=True))


RECOVERY_READERS = {".mcap": _recover_mcap, ".db3": _recover_sqlite, ".bag": _recover_ros1}
