find_package(hwy 1.4 REQUIRED)

# Highway, limited to the five x86 targets that are worth their compile time.
add_library(shoal_highway INTERFACE)
target_link_libraries(shoal_highway INTERFACE hwy::hwy)
target_compile_definitions(shoal_highway INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_SPR|HWY_AVX10_2)")

shoal_library(cpu
  SOURCES attention_tile.cpp cache_reader.cpp cache_stores.cpp cpu_device.cpp index_select.cpp
    kernels/amx.cpp kernels/kernels.cpp mla_prefill.cpp packing.cpp paged_attention.cpp products.cpp
    routing.cpp row_ops.cpp sampling.cpp thread_pool.cpp
  PUBLIC shoal_ops
  PRIVATE shoal_highway)
# Only the source decides which products are fused, so every tile shape rounds alike.
target_compile_options(shoal_cpu PRIVATE -ffp-contract=off)
# GCC's expression replacement delays one column's products until the next column's, which spills a
# tile's sums and can halve its speed. Clang has no such pass.
set_source_files_properties(kernels/kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-tree-ter;-Wno-ignored-optimization-argument")
