shoal_test(grammar SOURCES compiler_test.cpp LINK shoal_grammar)
