# What needs no toolkit, so that `shoal plan` needs no GPU.
shoal_library(cuda_loader SOURCES cuda_module.cpp cuda_sizing.cpp fa3/scratch.cpp
  deep_gemm/scratch.cpp gemm/coded_layout.cpp sm90/gemm/choice.cpp
  PUBLIC shoal_ops PRIVATE ${CMAKE_DL_LIBS})

# The toolkit's and NCCL's headers. The host code needs nothing else of them until it is linked.
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h PATH_SUFFIXES targets/x86_64-linux/include REQUIRED
  HINTS ${CMAKE_PREFIX_PATH})
find_path(NCCL_INCLUDE_DIR nccl_device.h REQUIRED)
include(deep_gemm/deep_gemm.cmake)
include(fa3/fa3.cmake)

# The module and the tests' emulator both link these. Each adds the kernels, a CUDA runtime,
# library_function(), make_nccl_window(), FlashAttention-3's launchers and DeepGEMM's kernels.
add_library(shoal_cuda_host OBJECT
  attention/mla.cpp
  copy_stream.cpp
  cuda_device.cpp
  cuda_ops.cpp
  deep_gemm/deep_gemm_ops.cpp
  deep_gemm/launcher.cpp
  fa3/fa3_attention.cpp
  gemm/gemm_ops.cpp
  gemm/nibble_packing.cpp
  gemm/tile_scales.cpp
  queue.cpp
  driver/arena.cpp
  driver/cudart_runtime.cpp
  driver/driver.cpp
  nccl/communicators.cpp
  nccl/nccl_fabric.cpp
  nccl/nccl_team.cpp
  nccl/nccl_window.cpp
  offload/cuda_offload_ops.cpp
  sm90/requirements.cpp
  driver/survey.cpp
  trail.cpp
  weight_packer.cpp)
target_link_libraries(shoal_cuda_host PUBLIC shoal_cuda_loader ${CMAKE_DL_LIBS})
shoal_compile_by_folder(shoal_cuda_host)
target_include_directories(shoal_cuda_host SYSTEM
  PUBLIC ${CUDA_INCLUDE_DIR} ${NCCL_INCLUDE_DIR} ${FA3_DIR})

# A target that links this compiles the kernels, against the simt.h on its include path.
add_library(shoal_cuda_kernels INTERFACE)
target_sources(shoal_cuda_kernels INTERFACE
  attention/attention.cu
  attention/cache.cu
  attention/index.cu
  attention/pool_keys.cu
  attention/widen.cu
  comm/exchange.cu
  comm/node_sum.cu
  comm/wait_timer.cu
  deep_gemm/glue.cu
  fa3/lists.cu
  sm90/gemm/coded_gemm.cu
  sm90/gemm/gemm.cu
  gemm/quantize.cu
  moe/combine.cu
  moe/group_pairs.cu
  moe/route.cu
  offload/convert.cu
  offload/mailbox.cu
  recurrent/delta_rule.cu
  recurrent/short_conv.cu
  rows/embed.cu
  rows/gate.cu
  rows/low_rank.cu
  rows/mix_snapshots.cu
  rows/mix_streams.cu
  rows/ngrams.cu
  rows/rows.cu
  sampling/accept_drafts.cu
  sampling/logprobs.cu
  sampling/sample.cu)

if(NOT SHOAL_CUDA)
  return()
endif()

set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_ARCHITECTURES 90a-real)  # Machine code only: the driver has nothing to compile.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

add_deep_gemm_kernels(shoal_deep_gemm deep_gemm/kernels.cu)
add_fa3_kernels()
add_library(shoal_cuda MODULE driver/libraries.cpp driver/module.cpp fa3/linkage.cpp
  nccl/nccl_port.cu)
target_link_libraries(shoal_cuda PRIVATE shoal_cuda_host shoal_cuda_kernels shoal_deep_gemm
  shoal_fa3)
target_include_directories(shoal_cuda PRIVATE sm90)
set(nvcc_flags --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
# Only NCCL's own device code may have a stack.
get_target_property(kernels shoal_cuda_kernels INTERFACE_SOURCES)
set_source_files_properties(${kernels} PROPERTIES
  COMPILE_OPTIONS -Xptxas=--warn-on-local-memory-usage)
# The kernels are held to this compiler. Another's register spill must not stop a user's build.
if(CMAKE_CUDA_COMPILER_VERSION MATCHES "^12\\.9\\.")
  list(APPEND nvcc_flags --Werror=all-warnings)
endif()
target_compile_options(shoal_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
target_link_options(shoal_cuda PRIVATE
  LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/driver/exports.map)
add_dependencies(product shoal_cuda)

if(SHOAL_TESTS)
  add_library(shoal_cuda_fragments_check OBJECT sm90/fragments_check.cu)
  target_include_directories(shoal_cuda_fragments_check PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(shoal_cuda_fragments_check SYSTEM PRIVATE ${CUTE_INCLUDE_DIR})
  target_compile_options(shoal_cuda_fragments_check PRIVATE --expt-relaxed-constexpr)
endif()
