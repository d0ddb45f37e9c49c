# Builds libdiffdet_plugins.so: the CUDA kernels and, where TensorRT's headers are found, their plugins.
#
#   TENSORRT_ROOT (variable or environment)    a folder with include/NvInferRuntime.h
#   CMAKE_CUDA_ARCHITECTURES, or CUDAARCHS     the GPUs to compile for
#   DIFFDET_TESTS                              also build the plugins' C++ tests
cmake_minimum_required(VERSION 3.22)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # A Jetson names its chip in the device tree, which needs no access to the GPU.
  set(DIFFDET_DEVICE_TREE /proc/device-tree/compatible CACHE FILEPATH "The board's list of compatible names")
  if(EXISTS "${DIFFDET_DEVICE_TREE}")
    file(STRINGS "${DIFFDET_DEVICE_TREE}" BOARD)
  endif()
  if(BOARD MATCHES "tegra23[49]")
    set(CMAKE_CUDA_ARCHITECTURES 87)  # Orin
  elseif(BOARD MATCHES "tegra264")
    set(CMAKE_CUDA_ARCHITECTURES 110)  # Thor
  else()
    # Turing, Ampere and Ada, Orin, Hopper; newer GPUs compile the PTX of the last.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 87-real 90)
  endif()
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
project(diffdet LANGUAGES CXX CUDA)
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
option(DIFFDET_TESTS "Build the plugins' C++ tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

add_library(diffdet_plugins SHARED plugins/layers.cu plugins/nms.cu plugins/resize.cu plugins/roi_align.cu plugins/version.cpp)
target_include_directories(diffdet_plugins PUBLIC plugins)
target_compile_options(diffdet_plugins PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra> $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)

if(NOT TENSORRT_ROOT)
  set(TENSORRT_ROOT "$ENV{TENSORRT_ROOT}")
endif()
if(TENSORRT_ROOT)
  find_path(TENSORRT_INCLUDE NvInferRuntime.h PATHS "${TENSORRT_ROOT}" PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE REQUIRED)
else()
  # JetPack has them in /usr/include/aarch64-linux-gnu.
  find_path(TENSORRT_INCLUDE NvInferRuntime.h PATH_SUFFIXES ${CMAKE_LIBRARY_ARCHITECTURE} aarch64-linux-gnu NO_CACHE)
endif()

if(TENSORRT_INCLUDE)
  message(STATUS "TensorRT plugins: built with the headers in ${TENSORRT_INCLUDE}")
  # A plugin only implements interfaces, so nothing links against libnvinfer.
  target_sources(diffdet_plugins PRIVATE plugins/roi_align_plugin.cpp)
  target_compile_definitions(diffdet_plugins PRIVATE DIFFDET_TENSORRT)
  target_include_directories(diffdet_plugins SYSTEM PUBLIC ${TENSORRT_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  if(DIFFDET_TESTS)
    add_executable(plugin_test tests/plugins/plugin_test.cpp plugins/roi_align_plugin.cpp)
    find_package(CUDAToolkit REQUIRED)
    target_link_libraries(plugin_test PRIVATE diffdet_plugins CUDA::cudart_static)
    enable_testing()
    add_test(NAME plugin_test COMMAND plugin_test)
  endif()
else()
  message(STATUS "TensorRT plugins: not built, as no headers were found; set TENSORRT_ROOT")
endif()
