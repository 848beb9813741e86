shoal_folder(. PUBLIC fmt::fmt nlohmann_json::nlohmann_json spdlog::spdlog Threads::Threads
  PRIVATE OpenSSL::Crypto)
