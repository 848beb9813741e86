find_package(spdlog REQUIRED)
shoal_test(engine SOURCES engine_test.cpp LINK shoal_engine spdlog::spdlog)
