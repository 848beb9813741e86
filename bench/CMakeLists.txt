add_executable(model_bench ceilings.cpp flags.cpp metered_device.cpp model_bench.cpp)
target_include_directories(model_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(model_bench PRIVATE shoal_cpu shoal_highway shoal_runner)

add_executable(context_bench context_bench.cpp metered_device.cpp)
target_include_directories(context_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(context_bench PRIVATE shoal_cpu shoal_runner)

add_executable(scheduler_bench scheduler_bench.cpp)
target_link_libraries(scheduler_bench PRIVATE shoal_scheduler)

add_executable(router_bench router_bench.cpp)
target_link_libraries(router_bench PRIVATE shoal_router)
