# The CUDA back end for the host: its own kernel sources, compiled as C++ against emulator/simt.h,
# and its own host code, linked to stand-ins for CUDA, NCCL and NVML.
get_target_property(kernels shoal_cuda_kernels INTERFACE_SOURCES)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX
  # A misaligned vector or an overflowing 32-bit offset stops the test.
  COMPILE_OPTIONS "-fno-strict-aliasing;-fsanitize=alignment,signed-integer-overflow;\
-fsanitize-trap=all")
shoal_library(cuda_emulator
  SOURCES ${kernels} emulator/async_copy.cpp emulator/cudart.cpp emulator/driver.cpp
    emulator/deep_gemm.cpp emulator/fa3.cpp
    emulator/gpu.cpp emulator/nccl.cpp emulator/nccl_port.cpp emulator/nvml.cpp emulator/simt.cpp
    emulator/tensor_cores.cpp emulator/thread_block.cpp emulator/virtual_memory.cpp
  PUBLIC shoal_cuda_host)
target_include_directories(shoal_cuda_emulator PUBLIC ${PROJECT_SOURCE_DIR}/tests emulator)
target_compile_options(shoal_cuda_emulator PRIVATE -ftls-model=initial-exec)

shoal_test(gpu
  SOURCES deep_gemm_test.cpp emulator_test.cpp
    host_code_test.cpp launches_test.cpp module_test.cpp node_sum_test.cpp
    schedule_test.cpp self_check_test.cpp sizing_test.cpp tiling_test.cpp
  LINK shoal_check shoal_cpu shoal_cuda_emulator shoal_cuda_loader shoal_families shoal_runner shoal_scheduler)
target_include_directories(gpu_test PRIVATE ${PROJECT_SOURCE_DIR})
if(SHOAL_CUDA)
  add_dependencies(gpu_test shoal_cuda)
endif()

shoal_test(gpu_exchange
  SOURCES abort_test.cpp exchange_bytes_test.cpp window_test.cpp
  LINK shoal_check shoal_cuda_emulator shoal_families)
target_include_directories(gpu_exchange_test PRIVATE ${PROJECT_SOURCE_DIR})

# These need a CUDA device, real or emulated, and the conformance suite's rig.
target_sources(conformance_test PRIVATE coded_gemm_test.cpp deep_gemm_conformance_test.cpp
  hybrid_ops_test.cpp kernels_test.cpp large_test.cpp window_ops_test.cpp)

shoal_test(gpu_serving
  SOURCES serving_test.cpp
  LINK shoal_check shoal_cpu shoal_cuda_loader shoal_families shoal_runner shoal_scheduler)
target_include_directories(gpu_serving_test PRIVATE ${PROJECT_SOURCE_DIR})

set(programs_with_cuda_cases conformance_test gpu_serving_test offload_test runner_test)

# Cases that reach no kernel which the others do not. Most have a twin that differs only in whether
# FlashAttention-3 is on.
set(twins Conformance.MlaStore*fa3 Conformance.GqaStore*fa3 Conformance.MlaAbsorb*fa3
  Conformance.QkNorm*fa3 Conformance.Sparse*fa3 Conformance.Deterministic*fa3
  Conformance.MlaDecode*fa3 Conformance.StoresAndAttention*fa3
  *.EachLayerGivesWhatItGivesAmongItsOwnKind/cuda_fa3 *.EachLayerTakesALongRow/cuda
  *Speculation.*/cuda_ngram *Speculation.*/cuda_sparse_mtp)
list(JOIN twins : twins)

# Makes <build>/emulated-<sms>, a build folder whose CUDA module is the emulator. Programs look for
# the module beside themselves, so their *cuda* cases run there unchanged.
function(shoal_emulated_build sms)
  set(folder ${PROJECT_BINARY_DIR}/emulated-${sms})
  add_library(emulated_${sms}_module MODULE emulator/module.cpp
    ${PROJECT_SOURCE_DIR}/src/compute/cuda/driver/module.cpp)
  target_compile_definitions(emulated_${sms}_module PRIVATE EMULATED_MULTIPROCESSORS=${sms})
  target_link_libraries(emulated_${sms}_module PRIVATE shoal_cuda_emulator)
  target_link_options(emulated_${sms}_module PRIVATE LINKER:--exclude-libs=ALL)
  set_target_properties(emulated_${sms}_module PROPERTIES
    OUTPUT_NAME shoal_cuda LIBRARY_OUTPUT_DIRECTORY ${folder}/lib)
  foreach(program IN LISTS programs_with_cuda_cases ITEMS draft_probe gpu_bench)
    add_custom_command(OUTPUT ${folder}/test-bin/${program}
      COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:${program}> ${folder}/test-bin/
      DEPENDS ${program})
    list(APPEND copies ${folder}/test-bin/${program})
  endforeach()
  add_custom_command(OUTPUT ${folder}/bin/shoal
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:shoal> ${folder}/bin/shoal
    DEPENDS shoal)
  list(APPEND copies ${folder}/bin/shoal)
  add_custom_target(emulated_${sms} ALL DEPENDS ${copies} emulated_${sms}_module)
  # The distribution test's thousands of draws take minutes here, and other cases compare each
  # draw with the reference's. So does the matrix of layouts, of which a few run.
  set(cases *cuda*:-*ExactDistribution*:*WholeMatrix*:${twins})
  if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
    set(cases Conformance.*cuda*:-*ExactDistribution*)  # The others take minutes each.
  endif()
  add_test(NAME GpuChecksPassOnAnEmulatorWith${sms}Sms
    COMMAND ${PROJECT_SOURCE_DIR}/tools/test-gpu ${folder} ${cases})
  add_test(NAME GpuTwinsPassOnAnEmulatorWith${sms}Sms
    COMMAND ${PROJECT_SOURCE_DIR}/tools/test-gpu ${folder} ${twins})
  set_tests_properties(GpuTwinsPassOnAnEmulatorWith${sms}Sms PROPERTIES
    ENVIRONMENT MEMCHECK=0 LABELS all)
  # ASan's own stack frames would fill up with those of ended threads.
  set_tests_properties(GpuChecksPassOnAnEmulatorWith${sms}Sms PROPERTIES
    ENVIRONMENT "MEMCHECK=0;ASAN_OPTIONS=detect_stack_use_after_return=0" TIMEOUT 1200 COST 100)
  add_test(NAME GpuBenchRehearsesOnAnEmulatorWith${sms}Sms
    COMMAND ${folder}/test-bin/gpu_bench --rehearse)
endfunction()

shoal_emulated_build(132)  # An H100: small problems get small tiles and many key splits.
shoal_emulated_build(1)    # The same problems get the tiles of large ones, and few splits.
set_tests_properties(GpuChecksPassOnAnEmulatorWith1Sms PROPERTIES LABELS all)
