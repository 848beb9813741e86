shoal_test(plan SOURCES plan_test.cpp LINK shoal_plan)
