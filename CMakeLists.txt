# Builds libdiffdet_plugins.so: the TensorRT plugin, with the RoIAlign kernel in it.
# Everywhere else NVRTC compiles the kernels, from the same sources, when they are first used.
# It also builds libdiffdet_register.so, which Triton loads to register the plugin, and libdiffdet_deepstream.so,
# which is DeepStream's box parser. Each library is built only if the headers that it needs are found.
#
#   TENSORRT_ROOT (variable or environment)    a folder with include/NvInferRuntime.h
#   DEEPSTREAM_ROOT (variable or environment)  a folder with includes/ or sources/includes/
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

  # What a library needs to register the plugin when it is loaded.
  add_library(diffdet_registration INTERFACE)
  target_sources(diffdet_registration INTERFACE plugins/deepstream_register.cpp)
  target_include_directories(diffdet_registration SYSTEM INTERFACE ${TENSORRT_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(diffdet_registration INTERFACE -Wall -Wextra)
  target_link_libraries(diffdet_registration INTERFACE ${CMAKE_DL_LIBS})
  add_library(diffdet_register MODULE)
  target_link_libraries(diffdet_register PRIVATE diffdet_registration)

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

if(NOT DEEPSTREAM_ROOT)
  set(DEEPSTREAM_ROOT "$ENV{DEEPSTREAM_ROOT}")
endif()
if(NOT DEEPSTREAM_ROOT)
  set(DEEPSTREAM_ROOT /opt/nvidia/deepstream/deepstream)
endif()
find_path(DEEPSTREAM_INCLUDE nvdsinfer_custom_impl.h PATHS "${DEEPSTREAM_ROOT}" PATH_SUFFIXES includes sources/includes NO_DEFAULT_PATH NO_CACHE)

if(NOT DEEPSTREAM_INCLUDE)
  message(STATUS "DeepStream parser: not built, as no headers were found; set DEEPSTREAM_ROOT")
elseif(NOT EXISTS "${TENSORRT_INCLUDE}/NvOnnxParser.h")
  message(STATUS "DeepStream parser: not built, as DeepStream's headers need TensorRT's, with NvOnnxParser.h")
else()
  message(STATUS "DeepStream parser: built with the headers in ${DEEPSTREAM_INCLUDE}")
  add_library(diffdet_deepstream SHARED plugins/deepstream_parser.cpp)
  target_include_directories(diffdet_deepstream SYSTEM PRIVATE ${DEEPSTREAM_INCLUDE})
  target_link_libraries(diffdet_deepstream PRIVATE diffdet_registration)
  if(DIFFDET_TESTS)
    add_executable(deepstream_test tests/plugins/deepstream_test.cpp)
    target_include_directories(deepstream_test SYSTEM PRIVATE ${DEEPSTREAM_INCLUDE} ${TENSORRT_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
    target_link_libraries(deepstream_test PRIVATE diffdet_deepstream)
  endif()
endif()
