shoal_test(machine SOURCES machine_test.cpp LINK shoal_cli)
