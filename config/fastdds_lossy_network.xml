<?xml version="1.0" encoding="UTF-8"?>
<!--
  For every process on a network that loses packets, such as Wi-Fi: export FASTRTPS_DEFAULT_PROFILES_FILE=<this file>
  From Kilted on, the variable is FASTDDS_DEFAULT_PROFILES_FILE.

  By default a datagram has up to 64 KB, and is lost with any one of its 45 packets. Here it is one packet.
  This profile names its own UDP transport, so ROS_AUTOMATIC_DISCOVERY_RANGE does not limit it.

  It sets no heartbeat period: Fast DDS 2 and 3 name that element differently, and each rejects a file with the other's.
-->
<dds xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <profiles>
    <transport_descriptors>
      <transport_descriptor>
        <transport_id>single_packets</transport_id>
        <type>UDPv4</type>
        <maxMessageSize>1400</maxMessageSize>
      </transport_descriptor>
    </transport_descriptors>
    <participant profile_name="host" is_default_profile="true">
      <rtps>
        <userTransports>
          <transport_id>single_packets</transport_id>
        </userTransports>
        <useBuiltinTransports>false</useBuiltinTransports>
      </rtps>
    </participant>
  </profiles>
</dds>
