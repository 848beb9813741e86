find_package(spdlog REQUIRED)
shoal_library(engine
  SOURCES engine.cpp step_meter.cpp
  PUBLIC shoal_scheduler shoal_text
  PRIVATE spdlog::spdlog)
