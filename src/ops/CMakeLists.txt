shoal_library(ops
  SOURCES
    cpu_layout.cpp cpu_sizing.cpp
    fp8_cache.cpp host_device.cpp cuda_sizing.cpp
    reference_sizing.cpp
    weights.cpp
  PUBLIC shoal_base)
