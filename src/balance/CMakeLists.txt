shoal_library(balance
  SOURCES heat_map.cpp placement.cpp record.cpp renumber.cpp
  PUBLIC shoal_base
  PRIVATE nlohmann_json::nlohmann_json)
