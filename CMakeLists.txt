# docs/installing.md describes the options.
cmake_minimum_required(VERSION 3.20)
project(anybit LANGUAGES NONE)

# CMake reads these once, and would ignore a change for as long as its cache lasts.
foreach(name CXX CXXFLAGS LDFLAGS)
  if(NOT DEFINED anybit_first_${name})
    set(anybit_first_${name} "$ENV{${name}}" CACHE INTERNAL "")
  elseif(NOT "${anybit_first_${name}}" STREQUAL "$ENV{${name}}")
    message(FATAL_ERROR
      "${name} has changed since ${CMAKE_BINARY_DIR} was made, and would be ignored. "
      "Delete that folder.")
  endif()
endforeach()

include(cmake/options.cmake)
if(anybit_requested_sets STREQUAL "none")
  message(STATUS "anybit: building no extension, since ANYBIT_CPU_ISAS is none")
  return()
endif()

enable_language(CXX)
include(cmake/compiler.cmake)
add_subdirectory(csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Left to itself, nanobind strips symbols, drops the stack protector and optimizes for size.
set(keep_flags NOSTRIP PROTECT_STACK)
if(anybit_level_given)
  list(APPEND keep_flags NOMINSIZE)
endif()
file(GLOB engine_bindings CONFIGURE_DEPENDS csrc/engine/bindings/*.cpp)
nanobind_add_module(_native ${keep_flags} csrc/bindings.cpp ${engine_bindings})
target_link_libraries(_native PRIVATE anybit_kernels)
install(TARGETS _native LIBRARY DESTINATION anybit/backends/cpu)

if(anybit_build_check STREQUAL "auto")
  set(anybit_build_check load)
  if(CMAKE_CROSSCOMPILING)
    set(anybit_build_check read)
  endif()
endif()
get_target_property(sets anybit_kernels INSTRUCTION_SETS)
# A target of its own runs on every build, so that a second try cannot install a bad binary.
add_custom_target(check_native ALL VERBATIM
  COMMAND Python::Interpreter "${PROJECT_SOURCE_DIR}/cmake/check_binary.py"
          ${anybit_build_check} "$<TARGET_FILE:_native>" ${sets})
add_dependencies(check_native _native)
