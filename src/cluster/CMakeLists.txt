find_package(ucx REQUIRED)

shoal_folder(control PUBLIC shoal_step PRIVATE OpenSSL::Crypto)
target_include_directories(shoal_control SYSTEM PUBLIC ${BOOST_INCLUDE_DIR})
shoal_folder(transfer
  PUBLIC shoal_control shoal_plan
  PRIVATE OpenSSL::Crypto ucx::ucp ucx::ucs ${CMAKE_DL_LIBS})
shoal_folder(rank
  PUBLIC shoal_check shoal_families shoal_registry shoal_transfer
  PRIVATE shoal_http shoal_hub shoal_tokenizer)
shoal_folder(diagnosis PUBLIC shoal_rank)
shoal_folder(launch PUBLIC shoal_diagnosis PRIVATE shoal_http OpenSSL::Crypto)
target_compile_definitions(shoal_rank PUBLIC SHOAL_VERSION="${PROJECT_VERSION}")
shoal_runs_once(shoal_rank shoal_diagnosis shoal_launch)
