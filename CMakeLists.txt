cmake_minimum_required(VERSION 3.20)
project(anybit LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)
nanobind_add_module(_native csrc/bindings.cpp csrc/engine/bindings.cpp)
target_link_libraries(_native PRIVATE anybit_kernels)
install(TARGETS _native LIBRARY DESTINATION anybit/backends/cpu)
