# Unpacks a Python source package, which uv finds on the index that it is set up for.
#
#   source_package(xgrammar VERSION 0.2.8 SHA256 ... [PATTERNS what to unpack])
#
# sets XGRAMMAR_USED_SOURCE and XGRAMMAR_USED_VERSION, which tools/package.py also reads for the
# licences. -DXGRAMMAR_SOURCE_DIR names a copy that is unpacked already, to build with no network.

include_guard()
set(SHOAL_CACHE ${PROJECT_BINARY_DIR}/downloads CACHE PATH "Where fetched sources are kept")

function(fetch_source_package name version sha256 patterns destination option)
  file(LOCK ${destination}.lock GUARD FUNCTION)
  if(EXISTS ${destination})
    return()
  endif()
  set(scratch ${destination}.partial)
  file(REMOVE_RECURSE ${scratch})
  file(WRITE ${scratch}/requirements.in "${name}==${version}\n")
  execute_process(
    COMMAND uv pip compile ${scratch}/requirements.in --no-deps --quiet --format pylock.toml
    OUTPUT_VARIABLE lock)
  set(status "1;uv did not find it")
  if(lock MATCHES "sdist = { url = \"([^\"]+)\"")
    file(DOWNLOAD ${CMAKE_MATCH_1} ${scratch}/source.tar.gz STATUS status INACTIVITY_TIMEOUT 60)
  endif()
  list(POP_FRONT status failed reason)
  if(NOT failed)
    file(SHA256 ${scratch}/source.tar.gz found)
    string(COMPARE NOTEQUAL ${found} ${sha256} failed)
    set(reason "its SHA-256 is ${found}, not ${sha256}")
  endif()
  if(failed)
    message(FATAL_ERROR "${name} ${version} could not be fetched: ${reason}\n"
      "Check the network, or unpack its source package and pass -D${option}.")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${scratch}/source.tar.gz DESTINATION ${scratch} PATTERNS ${patterns})
  file(RENAME ${scratch}/${name}-${version} ${destination})
  file(REMOVE_RECURSE ${scratch})
endfunction()

function(source_package name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "VERSION;SHA256" PATTERNS)
  if(NOT arg_PATTERNS)
    set(arg_PATTERNS *)
  endif()
  string(TOUPPER ${name} upper)
  set(${upper}_SOURCE_DIR "" CACHE PATH "An unpacked ${name} ${arg_VERSION}")
  set(source ${${upper}_SOURCE_DIR})
  if(NOT source)
    set(source ${SHOAL_CACHE}/${name}-${arg_VERSION})
    fetch_source_package(${name} ${arg_VERSION} ${arg_SHA256} "${arg_PATTERNS}" ${source}
      ${upper}_SOURCE_DIR)
  endif()
  set(${upper}_USED_SOURCE ${source} CACHE INTERNAL "")
  set(${upper}_USED_VERSION ${arg_VERSION} CACHE INTERNAL "")
endfunction()
