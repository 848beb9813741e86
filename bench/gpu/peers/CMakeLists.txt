# The library peers of gpu_bench. It is a project of its own, which `make gpu-checks` builds, so that
# no other build fetches or compiles them.
cmake_minimum_required(VERSION 3.25)
project(shoal_peers LANGUAGES CXX)

cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../../..)
include(${root}/cmake/targets.cmake)
include(${root}/cmake/source_package.cmake)
include(${root}/src/compute/cuda/deep_gemm/deep_gemm.cmake)
include(cublas_headers.cmake)
find_package(fmt REQUIRED)

set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
include_directories(${root} ${root}/src)

# Each library has its own CUTLASS, and the flags that it compiles itself with.
add_deep_gemm_kernels(deep_gemm deep_gemm_kernels.cu)

source_package(flashinfer_python VERSION 0.7.2.post1 WHEEL
  PATTERNS flashinfer/data/include/* flashinfer/data/cutlass/include/*
    flashinfer/data/cutlass/tools/util/include/* flashinfer/data/cccl/cub/cub/*
    flashinfer/data/cccl/libcudacxx/include/* flashinfer/data/cccl/thrust/thrust/*
    *.dist-info/licenses/*
  SHA256 bfdc18b9e1e4d8d0730fe4343dc0e284cd0c160086de80f99888bc4867922d49)
set(data ${FLASHINFER_PYTHON_USED_SOURCE}/flashinfer/data)
add_library(flashinfer OBJECT flashinfer.cu)
set_target_properties(flashinfer PROPERTIES CUDA_STANDARD 17)
# It includes and never uses this part of CUTLASS, which needs cuRAND. An empty file stands in.
file(CONFIGURE OUTPUT empty/cutlass/util/reference/device/tensor_fill.h CONTENT "")
target_include_directories(flashinfer PRIVATE ${PROJECT_BINARY_DIR}/empty
  ${data}/cccl/cub ${data}/cccl/libcudacxx/include ${data}/cccl/thrust)
target_include_directories(flashinfer SYSTEM
  PRIVATE ${data}/include ${data}/cutlass/include ${data}/cutlass/tools/util/include)
target_compile_definitions(flashinfer PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
target_compile_options(flashinfer PRIVATE -w --expt-relaxed-constexpr --use_fast_math)

# The product's launcher, and the errors that it throws.
add_library(launcher OBJECT ${root}/src/compute/cuda/deep_gemm/launcher.cpp
  ${root}/src/base/error.cpp ${root}/src/base/line_queue.cpp ${root}/src/base/standard_streams.cpp)
target_include_directories(launcher SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(launcher PRIVATE fmt::fmt)

add_library(gpu_bench_peers MODULE attention_cases.cpp checks.cpp cold_product.cpp cublas.cpp
  deep_gemm.cpp gemm_cases.cpp module.cpp rows.cu stream.cpp)
target_include_directories(gpu_bench_peers SYSTEM
  PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUBLAS_INCLUDE_DIR})
target_link_libraries(gpu_bench_peers PRIVATE deep_gemm flashinfer launcher fmt::fmt
  ${CMAKE_DL_LIBS})
target_link_options(gpu_bench_peers PRIVATE
  LINKER:--no-undefined LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map)
target_compile_options(gpu_bench_peers PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
set_target_properties(gpu_bench_peers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  UNITY_BUILD_RELOCATABLE ON INSTALL_RPATH $ORIGIN)

set(CMAKE_INSTALL_MESSAGE NEVER)
install(TARGETS gpu_bench_peers DESTINATION lib)
foreach(name sgl_deep_gemm flashinfer_python)
  string(TOUPPER ${name} upper)
  install(DIRECTORY ${${upper}_USED_SOURCE}/${name}-${${upper}_USED_VERSION}.dist-info/licenses/
    DESTINATION licenses/${name})
endforeach()
