shoal_library(runner SOURCES mtp_drafter.cpp runner.cpp staged_step.cpp PUBLIC shoal_model shoal_step)
