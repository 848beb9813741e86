# Unpacks a Python source package, or with WHEEL its only wheel, which uv finds on the index that it
# is set up for.
#
#   source_package(xgrammar VERSION 0.2.8 SHA256 ... [WHEEL] [PATTERNS what to unpack])
#
# sets XGRAMMAR_USED_SOURCE and XGRAMMAR_USED_VERSION, which tools/package.py also reads for the
# licences. -DXGRAMMAR_SOURCE_DIR names a copy that is unpacked already, to build with no network.

include_guard()
set(SHOAL_CACHE ${PROJECT_BINARY_DIR}/downloads CACHE PATH "Where fetched sources are kept")

function(fetch_source_package name version sha256 wheel patterns destination option)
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
  # A source package has a folder of its own at the top, and a wheel has none.
  set(field "sdist = ")
  set(top ${name}-${version})
  set(into ${scratch})
  if(wheel)
    set(field "wheels = \\[")
    set(into ${scratch}/${top})
  endif()
  if(lock MATCHES "${field}{ url = \"([^\"]+)\"")
    file(DOWNLOAD ${CMAKE_MATCH_1} ${scratch}/archive STATUS status INACTIVITY_TIMEOUT 60)
  endif()
  list(POP_FRONT status failed reason)
  if(NOT failed)
    file(SHA256 ${scratch}/archive found)
    string(COMPARE NOTEQUAL ${found} ${sha256} failed)
    set(reason "its SHA-256 is ${found}, not ${sha256}")
  endif()
  if(failed)
    message(FATAL_ERROR "${name} ${version} could not be fetched: ${reason}\n"
      "Check the network, or unpack its package and pass -D${option}.")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${scratch}/archive DESTINATION ${into} PATTERNS ${patterns})
  file(RENAME ${scratch}/${top} ${destination})
  file(REMOVE_RECURSE ${scratch})
endfunction()

function(source_package name)
  cmake_parse_arguments(PARSE_ARGV 1 arg WHEEL "VERSION;SHA256" PATTERNS)
  if(NOT arg_PATTERNS)
    set(arg_PATTERNS *)
  endif()
  string(TOUPPER ${name} upper)
  set(${upper}_SOURCE_DIR "" CACHE PATH "An unpacked ${name} ${arg_VERSION}")
  set(source ${${upper}_SOURCE_DIR})
  if(NOT source)
    set(source ${SHOAL_CACHE}/${name}-${arg_VERSION})
    fetch_source_package(${name} ${arg_VERSION} ${arg_SHA256} ${arg_WHEEL} "${arg_PATTERNS}"
      ${source} ${upper}_SOURCE_DIR)
  endif()
  set(${upper}_USED_SOURCE ${source} CACHE INTERNAL "")
  set(${upper}_USED_VERSION ${arg_VERSION} CACHE INTERNAL "")
endfunction()
