cmake_minimum_required(VERSION 3.16)
project(xfeat_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(builtin_interfaces REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(std_msgs REQUIRED)

rosidl_generate_interfaces(${PROJECT_NAME} msg/Features.msg msg/Matches.msg srv/ResetToPose.srv
  DEPENDENCIES builtin_interfaces geometry_msgs std_msgs)

# The generator already installs a Python package of this name, so add the modules and replace its __init__.py.
ament_get_python_install_dir(python_dir)
configure_file(xfeat_ros/__init__.py rosidl_generator_py/${PROJECT_NAME}/__init__.py COPYONLY)
file(GLOB package_files CONFIGURE_DEPENDS xfeat_ros/*/__init__.py)
foreach(package_file ${package_files})
  get_filename_component(package ${package_file} DIRECTORY)
  install(DIRECTORY ${package} DESTINATION ${python_dir}/${PROJECT_NAME}
    PATTERN __pycache__ EXCLUDE PATTERN definitions EXCLUDE)
endforeach()
install(DIRECTORY msg/ DESTINATION ${python_dir}/${PROJECT_NAME}/io/bags/definitions)

# Programs start with the interpreter that built the package, which may be a virtual environment's.
function(install_program name module)
  configure_file(cmake/program.in programs/${name} @ONLY)
  foreach(destination ${ARGN})
    install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/programs/${name} DESTINATION ${destination})
  endforeach()
endfunction()
install_program(tracker_node xfeat_ros.ros.__main__ lib/${PROJECT_NAME})
install_program(wait_for_tracker xfeat_ros.playback.wait lib/${PROJECT_NAME})
install_program(xfeat-ros xfeat_ros.cli bin lib/${PROJECT_NAME})

# Precompile the Numba kernels, so that the node's first start is fast. A failure does not stop the build.
option(COMPILE_LOOPS "Compile the Numba kernels while installing" ON)
if(COMPILE_LOOPS)
  install(CODE "execute_process(COMMAND \"${Python3_EXECUTABLE}\" -c
    \"import xfeat_ros.tracking.tracker, xfeat_ros.io.rvl, xfeat_ros.utils.jit as jit; jit.load_kernels()\"
    WORKING_DIRECTORY \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${python_dir}\")")
endif()

install(DIRECTORY config examples launch DESTINATION share/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)

ament_export_dependencies(rosidl_default_runtime)
ament_package()
