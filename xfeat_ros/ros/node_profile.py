"""Builds the Fast DDS XML profile of the node. Imports no ROS package."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

# A subscriber's default socket buffer holds three 64 KB datagrams, so large messages are sent one datagram a period.
PACED_BYTES_PER_PERIOD = 66_000
PACING_PERIOD_MS = 1
PACED_BYTES_PER_S = PACED_BYTES_PER_PERIOD * 1000 // PACING_PERIOD_MS
# The default of 3 s is the delay until a reliable subscriber requests a lost last message again.
HEARTBEAT_PERIOD_NS = 100_000_000
LOOPBACK_ADDRESS = "127.0.0.1"
MAX_PARTICIPANTS_PER_PEER = 32  # rmw_fastrtps's value for ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST


@dataclass(frozen=True)
class NodeProfile:
    """A UDP transport, with synchronous writers except for `paced_topics`."""

    major_version: int  # of Fast DDS; 3 renamed elements, and each version rejects a file with an unknown one
    receive_buffer_bytes: int
    paced_topics: Sequence[str] = ()  # fully qualified names
    unicast_peers: Sequence[str] = ()  # IPv4 addresses; if there are any, discovery uses no multicast
    loopback_only: bool = False
    use_builtin_transports: bool = False  # adds what FASTDDS_BUILTIN_TRANSPORTS names when a participant is created

    def to_xml(self) -> str:
        writers = "".join(self._build_writer(topic, is_paced=True) for topic in self.paced_topics)
        return (
            '<dds xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles"><profiles>'
            f"{self._build_transport()}{self._build_participant()}"
            f"{self._build_writer('xfeat_writer', is_paced=False)}{writers}"
            "</profiles></dds>"
        )

    def _build_transport(self) -> str:
        options = _build_element("receiveBufferSize", self.receive_buffer_bytes)
        if self.unicast_peers:
            options += _build_element("maxInitialPeersRange", MAX_PARTICIPANTS_PER_PEER)
        if self.loopback_only:
            options += _build_element("interfaceWhiteList/address", LOOPBACK_ADDRESS)
        descriptor = f"<transport_id>xfeat_udp</transport_id><type>UDPv4</type>{options}"
        return _build_element("transport_descriptors/transport_descriptor", descriptor)

    def _build_participant(self) -> str:
        rtps = _build_element("userTransports/transport_id", "xfeat_udp")
        rtps += _build_element("useBuiltinTransports", str(self.use_builtin_transports).lower())
        if self.unicast_peers:
            peers = "".join(_build_element("locator/udpv4/address", address) for address in self.unicast_peers)
            # An explicit unicast locator suppresses the default multicast locator.
            discovery = _build_element("metatrafficUnicastLocatorList", "<locator/>")
            rtps += _build_element("builtin", discovery + _build_element("initialPeersList", peers))
        if self.major_version < 3:
            limit = _build_element("bytesPerPeriod", PACED_BYTES_PER_PERIOD)
            limit += _build_element("periodMillisecs", PACING_PERIOD_MS)
            rtps += _build_element("throughputController", limit)  # applies to every asynchronous writer
        else:
            limit = _build_element("max_bytes_per_period", PACED_BYTES_PER_PERIOD)
            limit += _build_element("period_ms", PACING_PERIOD_MS)
            rtps += _build_element(
                "flow_controller_descriptor_list/flow_controller_descriptor", f"<name>xfeat_pacing</name>{limit}"
            )
        return f'<participant profile_name="xfeat" is_default_profile="true"><rtps>{rtps}</rtps></participant>'

    def _build_writer(self, profile_name: str, is_paced: bool) -> str:
        """rmw_fastrtps uses the profile that has a topic's name, or else the default profile."""
        heartbeat = "heartbeatPeriod" if self.major_version < 3 else "heartbeat_period"
        content = _build_element(f"times/{heartbeat}", f"<sec>0</sec><nanosec>{HEARTBEAT_PERIOD_NS}</nanosec>")
        if is_paced:
            controller = "" if self.major_version < 3 else _build_element("flow_controller_name", "xfeat_pacing")
            content += _build_element("qos/publishMode", f"<kind>ASYNCHRONOUS</kind>{controller}")
        default = "" if is_paced else ' is_default_profile="true"'
        return f'<data_writer profile_name="{escape(profile_name)}"{default}>{content}</data_writer>'


def _build_element(path: str, content: object) -> str:
    """Return `content` inside the nested elements of `path`, such as "times/heartbeatPeriod"."""
    for tag in reversed(path.split("/")):
        content = f"<{tag}>{content}</{tag}>"
    return str(content)
