shoal_library(ops
  SOURCES
    host_device.cpp cuda_sizing.cpp
    reference_sizing.cpp
    weights.cpp
  PUBLIC shoal_base)
