shoal_library(runner SOURCES runner.cpp staged_step.cpp PUBLIC shoal_model shoal_step)
