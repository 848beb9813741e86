add_executable(text_probe text_probe.cpp)
target_link_libraries(text_probe PRIVATE shoal_template shoal_output)
target_compile_options(text_probe PRIVATE -O1)
set_target_properties(text_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)

shoal_test(text SOURCES text_test.cpp token_cache_test.cpp LINK shoal_template shoal_output)
