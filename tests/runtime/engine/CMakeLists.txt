shoal_test(engine
  SOURCES draft_cost_model_test.cpp engine_test.cpp groups_test.cpp health_test.cpp masks_test.cpp
    load_cost_model_test.cpp resuming_test.cpp
  LINK shoal_engine)
add_dependencies(engine_test grammar_process)
