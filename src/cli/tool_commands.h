#pragma once

#include "cli/arguments.h"

// Commands that load no model, and have flags of their own. Each throws an Error for the caller to
// report.
namespace shoal {

std::vector<FlagSection> bench_flag_table();
std::vector<FlagSection> chat_flag_table();
std::vector<FlagSection> experts_flag_table();
std::vector<FlagSection> router_flag_table();
std::vector<FlagSection> verify_flag_table();

void run_bench(const Arguments& arguments);
void run_chat(const Arguments& arguments);
void run_experts(const Arguments& arguments);
void run_router(const Arguments& arguments);
void run_verify(const Arguments& arguments);

}  // namespace shoal
