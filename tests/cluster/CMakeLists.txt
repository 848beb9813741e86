shoal_test(cluster SOURCES kv_port_test.cpp messages_test.cpp LINK shoal_transfer)

add_library(failing_mmap MODULE failing_mmap.cpp)
set_target_properties(failing_mmap PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=all LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
