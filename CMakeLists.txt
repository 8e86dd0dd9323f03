cmake_minimum_required(VERSION 3.20)
project(relight LANGUAGES CXX)

include(csrc/kernels.cmake)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_kernels NOMINSIZE NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
add_kernels(_kernels)
install(TARGETS _kernels LIBRARY DESTINATION relight/backends/native)
