<?xml version="1.0"?>
<package format="3">
  <name>cefhri</name>
  <version>0.1.0</version>
  <description>Action recognition nodes for a robot cell</description>
  <maintainer email="maintainers@cefhri.invalid">cefhri maintainers</maintainer>
  <license>Apache-2.0</license>

  <!-- The Python distribution cefhri has no rosdep key. Install it with pip, for the Python that runs colcon. -->
  <exec_depend>builtin_interfaces</exec_depend>
  <exec_depend>cefhri_msgs</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>ros2run</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>vision_msgs</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
