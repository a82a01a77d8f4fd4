<?xml version="1.0" encoding="UTF-8"?>
<!--
  For the process that publishes the images: export FASTRTPS_DEFAULT_PROFILES_FILE=<this file>
  From Kilted on, the variable is FASTDDS_DEFAULT_PROFILES_FILE.

  A publisher writes each message into its own shared-memory segment, which by default holds 512 KB. A larger image
  overwrites its own beginning before a subscriber has read that. Best effort then loses it, and reliable sends it again.
  This profile adds no network transport, so ROS_AUTOMATIC_DISCOVERY_RANGE keeps its effect.
-->
<dds xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <profiles>
    <transport_descriptors>
      <transport_descriptor>
        <transport_id>large_images</transport_id>
        <type>SHM</type>
        <segment_size>33554432</segment_size>
      </transport_descriptor>
    </transport_descriptors>
    <participant profile_name="camera" is_default_profile="true">
      <rtps>
        <userTransports>
          <transport_id>large_images</transport_id>
        </userTransports>
      </rtps>
    </participant>
  </profiles>
</dds>
