"""Copies a ROS 2 bag, converting the messages of earlier releases to the current definitions."""

from collections.abc import Iterator
from pathlib import Path

from rosbags.rosbag2 import Reader, Writer

from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.writer import METADATA_VERSION, STORAGE_PLUGINS
from xfeat_ros.utils.errors import XFeatError

EMPTY_SEQUENCE = bytes(4)
UNKNOWN_HASH = "RIHS01_" + 64 * "0"


def write_upgraded_bag(source: Path, target: Path, storage: str) -> Iterator[None]:
    """Copy `source` to `target` with upgraded `Features` messages, yielding after each message.

    Messages of other types are copied byte for byte.
    """
    store = types.get_ros2_typestore()
    try:
        with (
            Reader(source) as reader,
            Writer(target, version=METADATA_VERSION, storage_plugin=STORAGE_PLUGINS[storage]) as writer,
        ):
            output_connections = {}
            for connection in reader.connections:
                qos = getattr(connection.ext, "offered_qos_profiles", ())
                if connection.msgtype == types.FEATURES or (
                    not connection.msgdef.data and connection.msgtype in store.fielddefs
                ):
                    output_connection = writer.add_connection(
                        connection.topic, connection.msgtype, typestore=store, offered_qos_profiles=qos
                    )
                else:
                    output_connection = writer.add_connection(
                        connection.topic,
                        connection.msgtype,
                        msgdef=connection.msgdef.data or " ",
                        rihs01=connection.digest or UNKNOWN_HASH,
                        offered_qos_profiles=qos,
                    )
                output_connections[connection.id] = output_connection
            for connection, time_ns, data in reader.messages():
                writer.write(
                    output_connections[connection.id],
                    time_ns,
                    _upgrade_features(data) if connection.msgtype == types.FEATURES else data,
                )
                yield
    except Exception as error:  # Corrupt data makes the parsers raise arbitrary exception types.
        raise XFeatError(f"{source} cannot be copied completely: {error}") from None


def _upgrade_features(data: bytes) -> bytes:
    """Return a serialised `Features` message in the current layout. That of release 0.1 ends before `positions`."""
    try:
        types.get_ros2_typestore().deserialize_cdr(data, types.FEATURES)
    except Exception:
        data = bytes(data) + EMPTY_SEQUENCE
        types.get_ros2_typestore().deserialize_cdr(data, types.FEATURES)
    return data
