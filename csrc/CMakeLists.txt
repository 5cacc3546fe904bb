# The kernels, as a library that knows nothing of Python. tests/native builds it too.
include(CheckCXXCompilerFlag)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
  message(FATAL_ERROR "anybit needs GCC 11+ or Clang 12+, not ${CMAKE_CXX_COMPILER_ID}. Set CXX to one.")
endif()

add_library(anybit_kernels STATIC
  bandwidth.cpp dispatch.cpp feedback.cpp fit.cpp linear.cpp matrix.cpp pack.cpp threads.cpp
  engine/attention.cpp engine/experts.cpp engine/program.cpp engine/projection.cpp engine/rowwise.cpp
  engine/step.cpp isa/portable.cpp)
target_compile_features(anybit_kernels PUBLIC cxx_std_17)
target_include_directories(anybit_kernels PUBLIC .)
set_target_properties(anybit_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# Multiplies are fused only where the code says so, which keeps results the same across kernels.
target_compile_options(anybit_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

function(add_instruction_set name)
  check_cxx_compiler_flag("${ARGN}" COMPILER_HAS_${name})
  if(NOT COMPILER_HAS_${name})
    message(WARNING "Leaving out the ${name} kernels: this compiler lacks ${ARGN}.")
    return()
  endif()
  target_sources(anybit_kernels PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
  target_compile_definitions(anybit_kernels PRIVATE ANYBIT_HAS_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx_vnni ${avx2} -mavxvnni)
  add_instruction_set(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_instruction_set(neon_dotprod -march=armv8.2-a+dotprod)
  add_instruction_set(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 raises this inside its own AVX-512 header, thousands of times.
  set_source_files_properties(isa/avx512_vnni.cpp PROPERTIES COMPILE_FLAGS
    "-Wno-uninitialized -Wno-maybe-uninitialized")
endif()
