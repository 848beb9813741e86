shoal_test(scheduler SOURCES drafts_test.cpp disaggregation_test.cpp recurrence_test.cpp scheduler_test.cpp
  simulation.cpp windows_test.cpp LINK shoal_scheduler)
