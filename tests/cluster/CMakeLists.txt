shoal_test(cluster SOURCES messages_test.cpp LINK shoal_cluster)
