shoal_library(request SOURCES request.cpp PUBLIC shoal_base)
