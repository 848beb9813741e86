shoal_test(scheduler SOURCES drafts_test.cpp disaggregation_test.cpp recurrence_test.cpp scheduler_test.cpp
  simulated_tiers.cpp simulation.cpp stages_test.cpp tiers_test.cpp windows_test.cpp LINK shoal_scheduler)
