# add_deep_gemm_kernels(target sources...) compiles instances of DeepGEMM's templates, with the
# CUTLASS that it brings and the flags that it compiles itself with.
include(${CMAKE_CURRENT_LIST_DIR}/../../../../cmake/source_package.cmake)

function(add_deep_gemm_kernels target)
  source_package(sgl_deep_gemm VERSION 0.2.5 WHEEL
    PATTERNS deep_gemm/include/* *.dist-info/licenses/*
    SHA256 e13778e53f682b806dd2c799b5ad81701114d9346044643a8df7589a845f34e6)
  cmake_path(SET sources NORMALIZE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../..)
  add_library(${target} OBJECT ${ARGN})
  target_include_directories(${target} PRIVATE ${sources})
  # Not as a system folder, which would come after the toolchain's own CUTLASS.
  target_include_directories(${target} BEFORE PRIVATE ${SGL_DEEP_GEMM_USED_SOURCE}/deep_gemm/include)
  target_compile_options(${target} PRIVATE -w --expt-relaxed-constexpr --expt-extended-lambda
    --ptxas-options=--register-usage-level=10)
endfunction()
