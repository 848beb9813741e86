shoal_library(runner
  SOURCES expert_keeper.cpp mtp_drafter.cpp runner.cpp staged_step.cpp
  PUBLIC shoal_model shoal_step)
