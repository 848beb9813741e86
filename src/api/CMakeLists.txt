shoal_library(api
  SOURCES
    api.cpp chat_completions.cpp completions.cpp errors.cpp fields.cpp generate.cpp generation.cpp
    openai.cpp operations.cpp priority.cpp request_fields.cpp service.cpp
  PUBLIC shoal_engine shoal_http nlohmann_json::nlohmann_json)
