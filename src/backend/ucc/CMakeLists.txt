find_package(ucc REQUIRED)
shoal_library(ucc SOURCES ucc_fabric.cpp PUBLIC shoal_ops PRIVATE ucc::ucc)
