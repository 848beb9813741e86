shoal_library(client
  SOURCES
    bench_api.cpp bench_chart.cpp bench_load.cpp bench_report.cpp bench_workload.cpp
    chat_session.cpp remote_server.cpp server_reply.cpp verify_distance.cpp verify_prompts.cpp
    verify_record.cpp verify_runs.cpp
  PUBLIC shoal_http nlohmann_json::nlohmann_json)
target_compile_options(shoal_client PRIVATE -O1)  # It waits on the network, and compiles sooner.
