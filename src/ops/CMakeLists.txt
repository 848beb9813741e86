shoal_library(ops SOURCES weights.cpp host_device.cpp PUBLIC shoal_base)
