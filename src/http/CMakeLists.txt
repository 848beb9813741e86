find_path(BOOST_INCLUDE_DIR boost/beast.hpp REQUIRED)
shoal_library(http SOURCES client.cpp server.cpp PUBLIC shoal_base)
target_include_directories(shoal_http SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
