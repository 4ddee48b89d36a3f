cmake_minimum_required(VERSION 3.16)
project(cefhri_msgs)

find_package(ament_cmake REQUIRED)
find_package(builtin_interfaces REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(std_msgs REQUIRED)

rosidl_generate_interfaces(${PROJECT_NAME}
  msg/Action.msg
  msg/ClassScore.msg
  msg/People.msg
  msg/Person.msg
  msg/Segment.msg
  srv/Ask.srv
  srv/Label.srv
  DEPENDENCIES builtin_interfaces std_msgs
)

ament_export_dependencies(rosidl_default_runtime)
ament_package()
