# The toolchain and the C++ libraries. `make` installs them; no root is needed.
name: shoal
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=14.4
  - sysroot_linux-64=2.28
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - pkg-config=0.29
  - clang-22=22.1  # Holds the built-in headers that clang-tidy parses.
  - compiler-rt22=22.1  # libFuzzer.
  - clang-tools=22.1
  - clang-format=22.1
  - python=3.12
  - uv=0.12
  - libboost-headers=1.91
  - libcurl=8.23
  - nlohmann_json=3.12
  - yaml-cpp=0.8
  - fmt=12.1
  - spdlog=1.17
  - libhwy=1.4
  - ucc=1.8
  - ucx=1.22
  - openssl=3
  - prometheus-cpp=1.3
  - patchelf=0.19
  - cutlass=4.3
  - oniguruma=6.9
  - libutf8proc=2.11
  - gtest=1.17
  - gmock=1.17
