pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)

shoal_folder(shared PUBLIC shoal_http)
shoal_folder(router PUBLIC shoal_http shoal_request PRIVATE prometheus-cpp::core)
shoal_folder(bench PUBLIC shoal_shared)
shoal_folder(verify PUBLIC shoal_shared)
shoal_folder(chat PUBLIC shoal_shared PRIVATE shoal_tokenizer PkgConfig::libedit)
shoal_folder(experts PUBLIC shoal_shared PRIVATE shoal_parallel)
shoal_runs_once(shoal_verify shoal_chat shoal_experts)
