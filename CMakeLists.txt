cmake_minimum_required(VERSION 3.20)
project(relight LANGUAGES CXX)

option(RELIGHT_WERROR "Treat compiler warnings as errors" OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# The compiler must not fuse a multiply and an add on its own: it might do so in one tile shape and not in
# another, and a token's result would then depend on its batch.
set(flags -Wall -Wextra -Wshadow -ffp-contract=off $<$<BOOL:${RELIGHT_WERROR}>:-Werror>)

nanobind_add_module(_kernels NOMINSIZE NB_SUPPRESS_WARNINGS csrc/bindings.cpp csrc/thread_pool.cpp)
target_compile_options(_kernels PRIVATE ${flags})
target_link_libraries(_kernels PRIVATE Threads::Threads)

# Compiles the one kernel source for an instruction set; the rest of the arguments are its compiler flags.
function(add_instruction_set name)
  add_library(kernels_${name} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(kernels_${name} PRIVATE RELIGHT_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE ${flags} ${ARGN})
  target_link_libraries(_kernels PRIVATE kernels_${name})
endfunction()

# Portable comes first, so that the linker keeps its copy of any inline function that the sets share.
add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(_kernels PRIVATE RELIGHT_HAS_AVX2)
endif()

install(TARGETS _kernels LIBRARY DESTINATION relight/backends/native)
