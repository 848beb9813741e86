shoal_test(conformance
  SOURCES attention_test.cpp batch.cpp cpu_invariance_test.cpp dense_test.cpp device_test.cpp
    draft_test.cpp exchange_test.cpp fixture.cpp fp8_cache_test.cpp index_test.cpp moe_test.cpp
    random_data.cpp rig.cpp sampling_test.cpp tolerance.cpp tolerance_test.cpp
  LINK shoal_cpu shoal_cuda_loader shoal_reference)
