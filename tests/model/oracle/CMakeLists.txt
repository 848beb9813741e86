add_executable(draft_probe draft_probe.cpp)
target_include_directories(draft_probe PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(draft_probe
  PRIVATE shoal_cpu shoal_cuda_loader shoal_families shoal_reference shoal_runner shoal_scheduler
    shoal_tokenizer)
target_compile_options(draft_probe PRIVATE -O1)
set_target_properties(draft_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
