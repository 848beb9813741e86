shoal_library(ops
  SOURCES
    cpu_layout.cpp cpu_sizing.cpp
    cuda_sizing.cpp fp8_cache.cpp host_device.cpp host_exchange_ops.cpp reference_sizing.cpp
    weights.cpp
  PUBLIC shoal_base)
# Rounding weights at load is a loop over each of them.
set_source_files_properties(weights.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
