#pragma once

#include <filesystem>

#include "apps/bench/bench_workload.h"

// Requests from a user's file: JSON objects, one a line or all in one array.
namespace shoal::client {

struct FileLengths {
  int64_t usual_output = 0;    // For a request that gives none.
  bool fixes_replies = false;  // It also stands for the length of a conversation's reply.
  std::optional<int64_t> longest_conversation;
};

struct RequestFile {
  std::vector<BenchRequest> requests;
  bool has_conversations = false;  // ShareGPT's, each of which gives its first question.
};

// Throws an Error that names the first entry that cannot be used.
RequestFile read_requests(const std::filesystem::path& file, const FileLengths& lengths);

}  // namespace shoal::client
