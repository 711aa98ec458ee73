cmake_minimum_required(VERSION 3.24)
project(pyccr LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

file(GLOB CPU_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu)

# pybind11 is slow to compile, so the extensions for one kind of device share an object.
foreach(bindings cpu_bindings cuda_bindings)
  add_library(${bindings} OBJECT EXCLUDE_FROM_ALL csrc/bindings.cpp)
  target_link_libraries(${bindings} PRIVATE pybind11::module)
endforeach()
target_compile_definitions(cuda_bindings PRIVATE PYCCR_CUDA)

function(add_extension name bindings)
  pybind11_add_module(${name} ${PROJECT_SOURCE_DIR}/csrc/module.cpp $<TARGET_OBJECTS:${bindings}> ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_definitions(${name} PRIVATE PYCCR_INIT=PyInit_${name})
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-psabi;-fno-math-errno;-fno-trapping-math;-fopenmp-simd>")
endfunction()

# One extension an instruction set: Python loads only the one that the processor runs, so no wide instruction can
# leak into a narrower build through a shared inline function.
function(add_cpu_extension name)
  add_extension(${name} cpu_bindings ${CPU_SOURCES})
  target_compile_options(${name} PRIVATE ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
endfunction()

if(PYCCR_SANITIZED)
  add_subdirectory(tests/native)
  return()
endif()

add_cpu_extension(_cpu_baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_extension(_cpu_avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  add_cpu_extension(_cpu_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512)
endif()

if(PYCCR_NVCC)
  include(csrc/cuda/architectures.cmake)
  cuda_architectures("${TORCH_CUDA_ARCH_LIST}" CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_COMPILER ${PYCCR_NVCC})
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  add_extension(_cuda cuda_bindings ${CUDA_SOURCES})
endif()
