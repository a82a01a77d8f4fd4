<?xml version="1.0" encoding="UTF-8"?>
<!--
  For the player of a replay: fastdds_replay.xml with the shared-memory segment of fastdds_large_images.xml.
-->
<dds xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <profiles>
    <transport_descriptors>
      <transport_descriptor>
        <transport_id>replay_shared_memory</transport_id>
        <type>SHM</type>
        <segment_size>33554432</segment_size>
      </transport_descriptor>
    </transport_descriptors>
    <participant profile_name="replay_player" is_default_profile="true">
      <rtps>
        <userTransports>
          <transport_id>replay_shared_memory</transport_id>
        </userTransports>
        <builtin>
          <discovery_config>
            <ignoreParticipantFlags>FILTER_DIFFERENT_HOST</ignoreParticipantFlags>
          </discovery_config>
        </builtin>
      </rtps>
    </participant>
  </profiles>
</dds>
