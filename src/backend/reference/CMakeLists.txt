shoal_library(reference
  SOURCES attention.cpp dense.cpp index.cpp moe.cpp reference_device.cpp sampling.cpp
  PUBLIC shoal_ops)
