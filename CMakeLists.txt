# For FetchContent and add_subdirectory. Bazel builds the package while CMake configures, and this file imports it.
cmake_minimum_required(VERSION 3.16)
project(Lacuna NONE)

set(LACUNA_BAZEL_OPTIONS "" CACHE STRING "A list of options for Lacuna's build, such as --config=cpu")
set(package "${CMAKE_CURRENT_BINARY_DIR}/package")

message(STATUS "Building Lacuna, which takes some minutes the first time")
execute_process(
  COMMAND ./bazelw --batch "--output_base=${CMAKE_CURRENT_BINARY_DIR}/bazel"
          run --experimental_convenience_symlinks=ignore ${LACUNA_BAZEL_OPTIONS} //:install -- "${package}"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "Lacuna's build failed; its messages are above")
endif()

include("${package}/lib/cmake/Lacuna/LacunaConfig.cmake")
set_target_properties(Lacuna::lacuna PROPERTIES IMPORTED_GLOBAL TRUE)
