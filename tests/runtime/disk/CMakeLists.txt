shoal_test(disk SOURCES page_files_test.cpp LINK shoal_disk)
