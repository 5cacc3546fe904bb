# Checks the compiler, and makes sure that the builder's choices reach it.
include_guard(GLOBAL)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
  message(FATAL_ERROR
    "anybit needs GCC 11+ or Clang 12+, not ${CMAKE_CXX_COMPILER_ID}. Set CXX to one. With Visual "
    "Studio, add its Clang tools and set CMAKE_ARGS=-TClangCL.")
endif()
if(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  message(FATAL_ERROR
    "GCC does not align the stack for AVX on Windows (its bug 54412). Set CXX to clang++.")
endif()

# A level in CXXFLAGS comes before the build type's own on the command line, and so would lose.
if(CMAKE_CXX_FLAGS MATCHES "(^| )[-/]O")
  set(anybit_level_given TRUE)
  foreach(type RELEASE RELWITHDEBINFO MINSIZEREL)
    string(REGEX REPLACE "(^| )[-/]O[^ ]*" "" CMAKE_CXX_FLAGS_${type} "${CMAKE_CXX_FLAGS_${type}}")
  endforeach()
endif()

# GCC-style flags, as this compiler takes them.
function(anybit_flags output)
  if(CMAKE_CXX_COMPILER_FRONTEND_VARIANT STREQUAL "MSVC")
    list(TRANSFORM ARGN PREPEND "/clang:")
  endif()
  set(${output} "${ARGN}" PARENT_SCOPE)
endfunction()
