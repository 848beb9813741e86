shoal_test(scheduler SOURCES scheduler_test.cpp simulation.cpp LINK shoal_scheduler)
