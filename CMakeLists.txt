cmake_minimum_required(VERSION 3.20)
project(circlet LANGUAGES C)

option(CIRCLET_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(HOST ${CMAKE_CURRENT_SOURCE_DIR}/src/circlet/kernels/c/host)

# No fast-math, and no contraction: the kernels ask for each fused multiply-add themselves.
add_compile_options(-Wall -Wextra -fno-math-errno -ffp-contract=off)
if(CIRCLET_WERROR)
  add_compile_options(-Werror)
endif()

find_package(Threads REQUIRED)
add_library(circlet SHARED ${HOST}/dispatch.c ${HOST}/run.c ${HOST}/thread_pool.c)
# Traps are off during a run. Saying so lets the loop that quantizes samples be vectorized.
target_compile_options(circlet PRIVATE -fno-trapping-math)
target_link_libraries(circlet PRIVATE Threads::Threads m)
set_target_properties(circlet PROPERTIES SUFFIX ".so")

function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(kernels_${name} OBJECT ${HOST}/kernel_table.c)
  target_compile_definitions(kernels_${name} PRIVATE KERNEL_TABLE=kernels_${name})
  target_compile_options(kernels_${name} PRIVATE -O2 ${ARGN})
  target_compile_definitions(circlet PRIVATE CIRCLET_HAS_${upper})
  target_link_libraries(circlet PRIVATE kernels_${name})
endfunction()

add_instruction_set(generic -DCIRCLET_ONE_LANE -std=c99 -pedantic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(sse2)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512vl -mavx512bw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm)" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  # GCC's first scheduling pass makes the widest tiles spill.
  add_instruction_set(neon $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|armv[78])")
  add_instruction_set(neon32 -march=armv7-a -mfpu=neon)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(BINDINGS ${CMAKE_CURRENT_BINARY_DIR}/_bindings.py)
  set(GENERATOR ${CMAKE_CURRENT_SOURCE_DIR}/tools/generate_bindings.py)
  add_custom_command(
    OUTPUT ${BINDINGS}
    COMMAND Python::Interpreter ${GENERATOR} ${BINDINGS} ${HOST}/../params.h ${HOST}/host.h
    DEPENDS ${GENERATOR} ${HOST}/../params.h ${HOST}/host.h)
  add_custom_target(bindings ALL DEPENDS ${BINDINGS})
  install(TARGETS circlet LIBRARY DESTINATION circlet/kernels)
  install(FILES ${BINDINGS} DESTINATION circlet/kernels)
endif()
