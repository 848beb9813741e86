include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

shoal_library(grammar
  SOURCES compiler.cpp grammar.cpp matcher.cpp patterns.cpp
  PUBLIC shoal_reply shoal_request shoal_text
  PRIVATE xgrammar)
target_link_libraries(xgrammar INTERFACE shoal_grammar)  # Which defines its log functions.
