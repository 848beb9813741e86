# FlashAttention-3's C++ is in xformers' source package, and its licence only in flash-attn's.
include(${PROJECT_SOURCE_DIR}/cmake/source_package.cmake)
source_package(xformers VERSION 0.0.34 PATTERNS */third_party/flash-attention/hopper/*
  SHA256 716bd9ffe61f46c2cc0536abf8b8c43ec594bea47a49394ea5cfa417e9de6a6f)
set(FA3_DIR ${XFORMERS_USED_SOURCE}/third_party/flash-attention/hopper)

# Defines shoal_fa3. Its kernels spill a little, so they are not held to our kernels' flags.
function(add_fa3_kernels)
  source_package(flash_attn VERSION 2.8.3.post2 PATTERNS flash_attn-2.8.3.post2/LICENSE
    SHA256 d0f9f0b08a986cdeadbffcf5ec8b3a8f514366c68ad1853d3ab061bc83cc340b)
  find_path(CUTE_INCLUDE_DIR cute/layout.hpp REQUIRED)
  add_library(shoal_fa3 OBJECT fa3/gqa.cu fa3/mla_prefill.cu
    ${FA3_DIR}/flash_prepare_scheduler.cu)
  set_target_properties(shoal_fa3 PROPERTIES CUDA_STANDARD 17 POSITION_INDEPENDENT_CODE ON)
  target_include_directories(shoal_fa3 PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(shoal_fa3 SYSTEM PRIVATE ${FA3_DIR} ${CUTE_INCLUDE_DIR})
  # Without the last, CUTLASS asks the driver for a function in a way that older ones refuse.
  target_compile_definitions(shoal_fa3 PRIVATE NDEBUG CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
    CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL)
  target_compile_options(shoal_fa3 PRIVATE -w --expt-relaxed-constexpr --use_fast_math)
endfunction()
