find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)
find_path(BOOST_INCLUDE_DIR boost/asio.hpp REQUIRED)
shoal_library(cluster
  SOURCES handshake.cpp leader.cpp member.cpp messages.cpp remote_steps.cpp switchboard.cpp
  PUBLIC shoal_step Threads::Threads
  PRIVATE OpenSSL::Crypto spdlog::spdlog)
target_include_directories(shoal_cluster SYSTEM PUBLIC ${BOOST_INCLUDE_DIR})
