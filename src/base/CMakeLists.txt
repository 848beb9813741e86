shoal_library(base SOURCES error.cpp files.cpp units.cpp PUBLIC fmt::fmt Threads::Threads)
