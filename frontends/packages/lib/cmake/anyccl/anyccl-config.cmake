# anyccl::nccl and anyccl::rccl are for programs, and anyccl::plugin is for plugins.

get_filename_component(anyccl_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(anyccl_EXECUTABLE "${anyccl_PREFIX}/bin/anyccl")
set(anyccl_PLUGIN_DIR "${anyccl_PREFIX}/lib/anyccl")

if(NOT TARGET anyccl::plugin)
  add_library(anyccl::plugin INTERFACE IMPORTED)
  add_library(anyccl::nccl SHARED IMPORTED)
  add_library(anyccl::rccl SHARED IMPORTED)
  set_target_properties(anyccl::plugin anyccl::nccl anyccl::rccl PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${anyccl_PREFIX}/include")
  set_target_properties(anyccl::nccl PROPERTIES
    IMPORTED_LOCATION "${anyccl_PREFIX}/lib/libnccl.so.2" IMPORTED_SONAME libnccl.so.2)
  set_target_properties(anyccl::rccl PROPERTIES
    IMPORTED_LOCATION "${anyccl_PREFIX}/lib/librccl.so.1" IMPORTED_SONAME librccl.so.1)
endif()
