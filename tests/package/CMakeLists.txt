cmake_minimum_required(VERSION 3.16)
project(uses_lacuna CXX)

find_package(Lacuna REQUIRED)
add_executable(with_cmake main.cc)
target_link_libraries(with_cmake Lacuna::lacuna)
