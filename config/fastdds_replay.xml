<?xml version="1.0" encoding="UTF-8"?>
<!--
  For the processes of a replay, except its player. The shared-memory segment is sized for the node's largest messages.

  With ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST, Fast DDS still listens on every interface, and replies to a robot that has
  this host in its ROS_STATIC_PEERS. FILTER_DIFFERENT_HOST makes it ignore that robot.
-->
<dds xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <profiles>
    <transport_descriptors>
      <transport_descriptor>
        <transport_id>replay_shared_memory</transport_id>
        <type>SHM</type>
        <segment_size>4194304</segment_size>
      </transport_descriptor>
    </transport_descriptors>
    <participant profile_name="replay" is_default_profile="true">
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
