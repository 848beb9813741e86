#pragma once

#include <string>
#include <string_view>
#include <vector>

// Server-sent events, whose lines may end in LF or CRLF.
namespace shoal::http {

inline constexpr std::string_view kLastEvent = "[DONE]";

class EventBuffer {
 public:
  // Gives the events that `bytes` completes, as they were sent, and keeps the rest.
  std::string add(std::string_view bytes);
  const std::string& rest() const { return rest_; }

 private:
  std::string rest_;
};

// What follows "data:" on each line that has it. The views point into `events`.
std::vector<std::string_view> event_data(std::string_view events);

inline std::string event_of(std::string_view data) {
  return std::string("data: ").append(data).append("\n\n");
}

inline std::string event_of(std::string_view name, std::string_view data) {
  return std::string("event: ").append(name).append("\n") + event_of(data);
}

}  // namespace shoal::http
