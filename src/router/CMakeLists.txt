find_package(prometheus-cpp REQUIRED)
shoal_library(router
  SOURCES
    broadcast.cpp health_checks.cpp json_outline.cpp leg.cpp metrics.cpp policy.cpp
    prefix_memory.cpp prompt_scores.cpp relay.cpp request_body.cpp router.cpp worker_pool.cpp
    worker_routes.cpp
  PUBLIC shoal_http
  PRIVATE prometheus-cpp::core)
