shoal_library(api
  SOURCES
    chat_format.cpp constraints.cpp json_schema.cpp parsing.cpp tools.cpp
    api.cpp chat_completions.cpp completions.cpp fields.cpp generate.cpp generation.cpp
    openai.cpp operations.cpp priority.cpp request_fields.cpp service.cpp
  PUBLIC shoal_engine shoal_http nlohmann_json::nlohmann_json)

find_package(prometheus-cpp REQUIRED)
find_package(spdlog REQUIRED)
target_sources(shoal_api PRIVATE
  expert_recorder.cpp metrics.cpp rendezvous.cpp request_log.cpp request_watch.cpp)
target_link_libraries(shoal_api PUBLIC prometheus-cpp::core PRIVATE spdlog::spdlog)
