# ros2 run robot_localization ekf_node --ros-args --params-file <this file>
# The filter broadcasts odom to base_link, so leave the tracker's publish_tf off.
/**:
  ros__parameters:
    frequency: 30.0
    world_frame: odom
    odom_frame: odom
    base_link_frame: base_link
    publish_tf: true
    two_d_mode: false

    odom0: xfeat/odom
    odom0_queue_size: 10
    # The twist alone. The pose drifts, and jumps when the tracker's node restarts or is reset to a pose.
    odom0_config: [false, false, false,  # position
                   false, false, false,  # orientation
                   true,  true,  true,   # linear velocity
                   true,  true,  true,   # angular velocity
                   false, false, false]  # acceleration
    odom0_twist_rejection_threshold: 5.0  # a Mahalanobis distance

    # Without other sensors the tracker publishes no odometry while it is lost, and the filter coasts at its last
    # velocity. Give the wheels to the tracker, as wheel_odom_topic, or else to the filter as below. Both together would
    # count them twice.
    # odom1: wheel/odom
    # odom1_config: [false, false, false, false, false, false, true, true, false, false, false, true, false, false, false]
