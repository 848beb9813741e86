shoal_library(kv SOURCES page_pool.cpp PUBLIC shoal_base)
