shoal_library(cuda_loader SOURCES cuda_module.cpp PUBLIC shoal_ops PRIVATE ${CMAKE_DL_LIBS})
