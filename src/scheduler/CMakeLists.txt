shoal_library(scheduler SOURCES scheduler.cpp PUBLIC shoal_kv shoal_step)
