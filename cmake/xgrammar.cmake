# Defines the target xgrammar. No package has it as a library, so it is built from its source.

include(${CMAKE_CURRENT_LIST_DIR}/source_package.cmake)
source_package(xgrammar VERSION 0.2.8
  SHA256 8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80)
set(source ${XGRAMMAR_USED_SOURCE})

file(GLOB sources ${source}/cpp/*.cc ${source}/cpp/converter_ext/*.cc ${source}/cpp/support/*.cc)
add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 COMPILE_OPTIONS -w
  EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(xgrammar
  SYSTEM PUBLIC ${source}/include ${source}/3rdparty/dlpack/include
  PRIVATE ${source}/3rdparty/picojson)
# Its errors and warnings come to src/text/grammar/back_end.cpp, and not to stderr.
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0
  XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_link_libraries(xgrammar PUBLIC Threads::Threads)
