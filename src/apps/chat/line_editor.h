#pragma once

#include <histedit.h>

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

namespace shoal::client {

// Reads messages from the terminal on stdin, with libedit. The history stays in memory.
class LineEditor {
 public:
  // It sets the process's locale and environment, so make it before any thread.
  explicit LineEditor(bool is_dumb);

  // What was typed or pasted up to Enter, as UTF-8. Nothing once the user leaves.
  std::optional<std::string> read();

 private:
  bool is_dumb_;
  std::unique_ptr<FILE, int (*)(FILE*)> opened_{nullptr, std::fclose};
  FILE* screen_ = stderr;  // Or the terminal itself, if stderr goes elsewhere.
  std::unique_ptr<History, decltype(&history_end)> history_{nullptr, history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> editor_{nullptr, el_end};
};

}  // namespace shoal::client
