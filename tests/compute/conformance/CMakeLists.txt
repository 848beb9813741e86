shoal_test(conformance
  SOURCES cpu_invariance_test.cpp dense_test.cpp device_test.cpp draft_test.cpp exchange_test.cpp
    fixture.cpp fp8_cache_test.cpp index_test.cpp moe_test.cpp pooling_test.cpp recurrent_test.cpp
    sampling_test.cpp tolerance_test.cpp
  LINK shoal_check shoal_cpu shoal_cuda_loader)
