cmake_minimum_required(VERSION 3.16)
project(starter CXX)

if(LACUNA_GIT_URL)
  include(FetchContent)
  set(LACUNA_COMMIT main CACHE STRING "The commit, tag or branch of Lacuna to build")
  FetchContent_Declare(Lacuna GIT_REPOSITORY "${LACUNA_GIT_URL}" GIT_TAG "${LACUNA_COMMIT}")
  FetchContent_MakeAvailable(Lacuna)
else()
  find_package(Lacuna 0.1 REQUIRED)
endif()

add_executable(starter main.cc)
target_link_libraries(starter Lacuna::lacuna)
