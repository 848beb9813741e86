include_directories(${PROJECT_SOURCE_DIR})

add_executable(model_bench cache_filler.cpp ceilings.cpp metered_device.cpp model_bench.cpp)
target_link_libraries(model_bench
  PRIVATE shoal_cpu shoal_families shoal_flags shoal_highway shoal_speed)

add_executable(context_bench cache_filler.cpp context_bench.cpp metered_device.cpp)
target_link_libraries(context_bench PRIVATE shoal_cpu shoal_families shoal_speed)

add_executable(delta_bench delta_bench.cpp single_step.cpp)
target_link_libraries(delta_bench PRIVATE shoal_conformance shoal_cpu shoal_highway)

add_executable(scheduler_bench scheduler_bench.cpp)
target_link_libraries(scheduler_bench PRIVATE shoal_scheduler)

add_executable(router_bench router_bench.cpp)
target_link_libraries(router_bench PRIVATE shoal_router)

shoal_library(host_server SOURCES host/child.cpp host/server.cpp host/stand_in.cpp
  PUBLIC shoal_app shoal_router)

add_executable(host_bench host/main.cpp host/sockets.cpp host/thread_times.cpp)
target_link_libraries(host_bench PRIVATE shoal_host_server)
shoal_compile_by_folder(host_bench)

add_executable(length_bench length/main.cpp length/steps.cpp length/turns.cpp)
target_link_libraries(length_bench PRIVATE shoal_cpu shoal_host_server shoal_runner)
target_compile_definitions(length_bench
  PRIVATE SHOAL_PROSE_FILE="${PROJECT_SOURCE_DIR}/docs/architecture.md")
shoal_compile_by_folder(length_bench)
shoal_runs_once(shoal_host_server host_bench length_bench)

add_executable(exchange_bench exchange_bench.cpp process_pair.cpp)
target_link_libraries(exchange_bench PRIVATE shoal_cpu shoal_families shoal_runner shoal_ucx)

add_executable(transfer_bench process_pair.cpp transfer_bench.cpp)
target_link_libraries(transfer_bench PRIVATE shoal_cpu shoal_transfer)

add_executable(load_bench load_bench.cpp)
target_link_libraries(load_bench PRIVATE shoal_cpu shoal_decoder shoal_families)

add_executable(gpu_bench gpu/arrays.cpp gpu/attention.cpp gpu/batch.cpp gpu/comparison.cpp
  gpu/decode_step.cpp gpu/exchange.cpp gpu/main.cpp gpu/gemms.cpp gpu/hybrid.cpp gpu/norms.cpp
  gpu/offload.cpp gpu/stopwatch.cpp gpu/tiles.cpp gpu/window.cpp)
target_link_libraries(gpu_bench PRIVATE shoal_cpu shoal_cuda_loader shoal_families shoal_flags
  shoal_offload shoal_runner shoal_scheduler ${CMAKE_DL_LIBS})
