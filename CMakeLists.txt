# Builds libdiffdet_plugins.so: the TensorRT plugin, with the RoIAlign kernel in it.
# Everywhere else NVRTC compiles the kernels, from the same sources, when they are first used.
#
#   TENSORRT_ROOT (variable or environment)    a folder with include/NvInferRuntime.h
#   CMAKE_CUDA_ARCHITECTURES, or CUDAARCHS     the GPUs to compile for
#   DIFFDET_TESTS                              also build the plugin's C++ tests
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
    set(DIFFDET_ANY_GPU ON CACHE INTERNAL "No architectures were chosen")
  endif()
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
project(diffdet LANGUAGES CXX CUDA)
if(DIFFDET_ANY_GPU)
  # Machine code for each, since a driver refuses the PTX of an nvcc that is newer than itself.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 87-real 90)  # Turing, Ampere and Ada, Orin, Hopper
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)  # Blackwell
  endif()
endif()
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
option(DIFFDET_TESTS "Build the plugin's C++ tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

add_library(diffdet_kernel OBJECT plugins/roi_align_launch.cu)
set_target_properties(diffdet_kernel PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(diffdet_kernel PUBLIC plugins)
target_include_directories(diffdet_kernel SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(diffdet_kernel PRIVATE -lineinfo)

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
  message(STATUS "TensorRT plugin: built with the headers in ${TENSORRT_INCLUDE}")
  # A plugin only implements interfaces, so nothing links against libnvinfer.
  add_library(diffdet_plugins SHARED plugins/roi_align_plugin.cpp)
  target_link_libraries(diffdet_plugins PRIVATE diffdet_kernel)
  target_include_directories(diffdet_plugins SYSTEM PUBLIC ${TENSORRT_INCLUDE})
  target_compile_options(diffdet_plugins PRIVATE -Wall -Wextra)
  if(DIFFDET_TESTS)
    add_executable(plugin_test tests/plugins/plugin_test.cpp)
    find_package(CUDAToolkit REQUIRED)
    target_link_libraries(plugin_test PRIVATE diffdet_plugins CUDA::cudart_static)
    enable_testing()
    add_test(NAME plugin_test COMMAND plugin_test)
  endif()
else()
  message(STATUS "TensorRT plugin: not built, as no headers were found; set TENSORRT_ROOT")
endif()
