# Sets CUBLAS_INCLUDE_DIR. conda-forge has cuBLAS's headers in a package of 94 KB, and micromamba can
# take that without the library. With no micromamba, the module is built without this peer.

set(version 12.9.2.10)
set(build h676940d_0)
set(sha256 3a68ef147c0a7fdd59286e49c4dd1a03be9ea6180b12ee5324ecd555c17419bb)
set(prefix ${SHOAL_CACHE}/libcublas-dev-${version})
set(record ${prefix}/conda-meta/libcublas-dev-${version}-${build}.json)

find_program(MICROMAMBA micromamba)
if(MICROMAMBA AND NOT EXISTS ${record})
  file(REMOVE_RECURSE ${prefix})
  execute_process(COMMAND ${MICROMAMBA} create --yes --quiet --no-deps --prefix ${prefix}
    --override-channels --channel conda-forge libcublas-dev=${version}=${build})
endif()
if(NOT EXISTS ${record})
  message(WARNING "cuBLASLt is left out of the peers: its headers are fetched with micromamba")
  return()
endif()
file(READ ${record} fields)
string(JSON found GET "${fields}" sha256)
if(NOT found STREQUAL sha256)
  message(FATAL_ERROR "The SHA-256 of libcublas-dev ${version} is ${found}, not ${sha256}")
endif()
set(CUBLAS_INCLUDE_DIR ${prefix}/targets/x86_64-linux/include)
