shoal_library(checkpoint
  SOURCES json_file.cpp model_config.cpp safetensors.cpp
  PUBLIC shoal_base
  PRIVATE nlohmann_json::nlohmann_json)
