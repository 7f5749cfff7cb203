cmake_minimum_required(VERSION 3.16)
project(starter CXX)

find_package(Lacuna REQUIRED)
add_executable(starter main.cc)
target_link_libraries(starter Lacuna::lacuna)
