# Builds the plugin against an installed anyccl, tests it, and packs it as a deb or a wheel.
cmake_minimum_required(VERSION 3.16)
set(PLUGIN toy)
project(anyccl-${PLUGIN} VERSION 1.0.0 DESCRIPTION "A device plugin for anyccl" LANGUAGES C)

find_package(anyccl 0.1 REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(anyccl_${PLUGIN} MODULE ${sources})
set_target_properties(anyccl_${PLUGIN} PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
# A fused multiply-add would round once where the other devices round twice.
target_compile_options(anyccl_${PLUGIN} PRIVATE -ffp-contract=off)
target_link_libraries(anyccl_${PLUGIN} PRIVATE anyccl::plugin Threads::Threads m)

set(CONFORM_OPTIONS "" CACHE STRING "More options for anyccl conform, separated by ;")
enable_testing()
add_test(NAME conform
  COMMAND ${anyccl_EXECUTABLE} conform ${CONFORM_OPTIONS} $<TARGET_FILE:anyccl_${PLUGIN}>)

if(SKBUILD)
  # The package that the entry point in pyproject.toml names.
  install(TARGETS anyccl_${PLUGIN} DESTINATION anyccl_${PLUGIN})
else()
  # In a deb or an rpm, this is /usr/lib/anyccl.
  install(TARGETS anyccl_${PLUGIN} DESTINATION lib/anyccl)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "Your name and address")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  include(CPack)
endif()
