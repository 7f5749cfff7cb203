# Defines the target Lacuna::lacuna.
if(NOT TARGET Lacuna::lacuna)
  get_filename_component(_lacuna_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(Lacuna::lacuna SHARED IMPORTED)
  set_target_properties(Lacuna::lacuna PROPERTIES
    IMPORTED_LOCATION "${_lacuna_prefix}/lib/liblacuna.so"
    IMPORTED_SONAME liblacuna.so
    INTERFACE_INCLUDE_DIRECTORIES "${_lacuna_prefix}/include"
    INTERFACE_COMPILE_FEATURES cxx_std_20)
  unset(_lacuna_prefix)
endif()
