cmake_minimum_required(VERSION 3.20)
project(circlet LANGUAGES C)

option(CIRCLET_WERROR "Treat compiler warnings as errors" OFF)
set(CIRCLET_KERNEL_OPTIMIZATION -O2 CACHE STRING "With sanitizers, -O0 builds many times faster")

set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(HOST ${CMAKE_CURRENT_SOURCE_DIR}/src/circlet/kernels/c/host)

# No fast-math, and no contraction: the kernels ask for each fused multiply-add themselves.
add_compile_options(-Wall -Wextra -fno-math-errno -ffp-contract=off)
if(CIRCLET_WERROR)
  add_compile_options(-Werror)
endif()

find_package(Threads REQUIRED)
add_library(circlet SHARED ${HOST}/dispatch.c ${HOST}/run.c ${HOST}/thread_pool.c
  ${HOST}/mlperf_kws.c ${HOST}/micro_speech.c)
# Traps are off during a run. Saying so lets the loop that quantizes samples be vectorized.
target_compile_options(circlet PRIVATE -fno-trapping-math)
target_link_libraries(circlet PRIVATE Threads::Threads m)
set_target_properties(circlet PROPERTIES SUFFIX ".so")

# The kernels are compiled once for each instruction set that this processor may have. The fields of
# a record are explained at InstructionSet in kernels/target.py.
set(RECORDS ${HOST}/../isa/sets.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${RECORDS})

# An older compiler may not know a set's dot products. Its base then serves.
include(CheckCSourceCompiles)
function(can_build_set name features flags)
  string(REGEX MATCH "-march=[^ ]+" CMAKE_REQUIRED_FLAGS "${flags}")
  set(check 0)
  if(features)
    string(REGEX MATCH "[^ ]+$" newest "${features}")
    set(CMAKE_REQUIRED_FLAGS -m${newest})
    set(check "__builtin_cpu_supports(\"${newest}\")")
  endif()
  check_c_source_compiles("int main(void) { return ${check}; }" CAN_BUILD_${name})
endfunction()

function(add_instruction_set record)
  foreach(field name base lanes registers processors pointer_bytes x86_features flags hwcap)
    string(JSON ${field} ERROR_VARIABLE missing GET "${record}" ${field})
  endforeach()
  if(processors AND NOT CMAKE_SYSTEM_PROCESSOR MATCHES "${processors}"
     OR pointer_bytes AND NOT CMAKE_SIZEOF_VOID_P EQUAL pointer_bytes)
    return()
  endif()

  if(base)
    can_build_set(${name} "${x86_features}" "${flags}")
    if(NOT CAN_BUILD_${name})
      return()
    endif()
  endif()

  set(families dots products windows integers transformers others)
  add_library(kernels_${name} OBJECT)
  target_link_libraries(circlet PRIVATE kernels_${name})
  target_compile_definitions(kernels_${name} PRIVATE KERNEL_SET=${name}
    CIRCLET_ISA="isa/${name}.h" CIRCLET_LANES=${lanes} CIRCLET_REGISTERS=${registers})
  target_compile_options(kernels_${name} PRIVATE ${CIRCLET_KERNEL_OPTIMIZATION})
  if(flags)
    target_compile_options(kernels_${name} PRIVATE "SHELL:${flags}")
  endif()

  set(is_usable 1)
  if(x86_features)
    separate_arguments(x86_features)
    foreach(feature IN LISTS x86_features)
      target_compile_options(kernels_${name} PRIVATE -m${feature})
      string(APPEND is_usable " && __builtin_cpu_supports(\"${feature}\")")
    endforeach()
  endif()
  if(hwcap)
    string(APPEND is_usable " && (getauxval(AT_HWCAP) & ${hwcap})")
  endif()
  string(APPEND BUILT_SETS "INSTRUCTION_SET(${name}, ${is_usable})\n")
  foreach(family IN LISTS families)
    if(base AND NOT family STREQUAL "dots")
      string(APPEND BUILT_SETS "FAMILY(${base}, ${family})\n")
      continue()
    endif()
    target_sources(kernels_${name} PRIVATE ${HOST}/tables/${family}.c)
    string(APPEND BUILT_SETS "FAMILY(${name}, ${family})\n")
  endforeach()
  set(BUILT_SETS "${BUILT_SETS}" PARENT_SCOPE)
endfunction()

file(READ ${RECORDS} records)
string(JSON count LENGTH "${records}")
math(EXPR last "${count} - 1")
foreach(index RANGE ${last})
  string(JSON record GET "${records}" ${index})
  add_instruction_set("${record}")
endforeach()
file(CONFIGURE OUTPUT built_sets.h CONTENT "${BUILT_SETS}")
target_include_directories(circlet PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(BINDINGS ${CMAKE_CURRENT_BINARY_DIR}/_bindings.py)
  set(GENERATOR ${CMAKE_CURRENT_SOURCE_DIR}/tools/generate_bindings.py)
  set(HEADERS ${HOST}/host.h ${HOST}/front_ends.h)
  file(GLOB INCLUDED ${HOST}/../params.h ${HOST}/../params/*.h ${HOST}/../sound/records.h)
  add_custom_command(
    OUTPUT ${BINDINGS}
    COMMAND Python::Interpreter ${GENERATOR} ${BINDINGS} ${HEADERS}
    DEPENDS ${GENERATOR} ${HEADERS} ${INCLUDED})
  add_custom_target(bindings ALL DEPENDS ${BINDINGS})
  install(TARGETS circlet LIBRARY DESTINATION circlet/kernels)
  install(FILES ${BINDINGS} DESTINATION circlet/kernels)
endif()
