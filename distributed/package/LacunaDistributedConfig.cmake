# Defines the target Lacuna::distributed, which brings Lacuna::lacuna with it.
include("${CMAKE_CURRENT_LIST_DIR}/../Lacuna/LacunaConfig.cmake")
if(NOT TARGET Lacuna::distributed)
  get_filename_component(_lacuna_libraries "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
  add_library(Lacuna::distributed SHARED IMPORTED)
  set_target_properties(Lacuna::distributed PROPERTIES
    IMPORTED_LOCATION "${_lacuna_libraries}/liblacuna_distributed.so"
    IMPORTED_SONAME liblacuna_distributed.so
    INTERFACE_LINK_LIBRARIES Lacuna::lacuna)
  unset(_lacuna_libraries)
endif()
