// Calls whose arguments are one JSON object. Each is a head, the arguments and a tail. The head
// nearly always gives the name, and then the arguments stream. If not, the call waits for its end.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/trim.h"
#include "reply/call_parser.h"
#include "reply/json_arguments.h"

namespace shoal {
namespace {

using nlohmann::json;
using Syntax = ToolFormat::Syntax;

// Empty unless `object` has a string under `key`.
std::string string_at(const json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

std::string delimited_name(const ToolFormat& format, std::string_view head) {
  if (const size_t lead = head.find(format.before_name); lead != std::string_view::npos) {
    head.remove_prefix(lead + format.before_name.size());
  }
  head = trimmed(head);
  head = trimmed(head.substr(0, head.find_first_of("<`\n")));
  if (format.syntax != Syntax::kNumbered) return std::string(head);
  const size_t digits = head.find_last_not_of("0123456789") + 1;
  if (digits == 0) return "";  // Some of Kimi's models write only the number.
  return std::string(head.substr(0, head[digits - 1] == ':' ? digits - 1 : head.size()));
}

// The tool with the fewest parameters that has one for every argument.
std::string name_by_arguments(const std::vector<ToolSignature>& tools, std::string_view text) {
  const json arguments = json::parse(text, nullptr, false);
  const ToolSignature* best = tools.size() == 1 ? tools.data() : nullptr;
  for (const ToolSignature& tool : tools) {
    const auto given = std::ranges::count_if(
        tool.parameters, [&](const std::string& name) { return arguments.contains(name); });
    if (!arguments.is_object() || given < std::ssize(arguments)) continue;
    if (best == nullptr || tool.parameters.size() < best->parameters.size()) best = &tool;
  }
  return best != nullptr ? best->name : "";
}

class JsonCallParser final : public CallParser {
 public:
  JsonCallParser(const ToolFormat& format, std::shared_ptr<const std::vector<ToolSignature>> tools)
      : format_(format), tools_(std::move(tools)) {}

  bool step(Scanner& text, Answer& answer) override {
    switch (state_) {
      case State::kContent:
        return read_content(text, answer);
      case State::kEnvelope:
        return read_envelope(text, answer);
      case State::kHead:
        return read_head(text, answer);
      case State::kArguments:
        return read_arguments(text, answer);
      case State::kTail:
        break;
    }
    return read_tail(text, answer);
  }

 private:
  enum class State { kContent, kEnvelope, kHead, kArguments, kTail };

  // The call being read.
  struct Parts {
    std::string head;
    std::string arguments;  // Until the call has a name.
    std::string tail;
    JsonExtent envelope;
    bool named = false;  // It is the answer's last.
  };

  bool enveloped() const { return format_.syntax == Syntax::kEnveloped; }

  bool read_content(Scanner& text, Answer& answer) {
    const auto [words, marker] = enveloped()
                                     ? text.read_until({format_.call_begin})
                                     : text.read_until({format_.block_begin, format_.block_end,
                                                        format_.call_begin, format_.call_end});
    answer.content.append(words);
    if (marker.empty()) return false;
    if (!enveloped()) answer.content.mark();
    if (marker == format_.call_begin) {
      call_ = {};
      state_ = enveloped() ? State::kEnvelope : State::kHead;
    }
    return true;
  }

  // This format's tag is plain enough to turn up in prose, so it counts only before a brace.
  bool read_envelope(Scanner& text, Answer& answer) {
    call_.head += text.read_blanks();
    if (text.rest().empty()) {
      if (text.ended()) answer.content.mark();
      return false;
    }
    if (text.rest().starts_with('{')) {
      answer.content.mark();
      state_ = State::kHead;
    } else {
      answer.content.append(std::string(format_.call_begin) + call_.head);
      state_ = State::kContent;
    }
    return true;
  }

  bool read_head(Scanner& text, Answer& answer) {
    const auto [head, marker] =
        text.peek_until({"{", format_.call_end, format_.call_begin, format_.block_end});
    call_.head += head;
    call_.envelope.take(head);
    text.skip(head.size());
    if (marker.empty()) {
      if (!text.ended() || !enveloped() || !call_.envelope.closed()) return false;
      state_ = State::kTail;
    } else if (marker != "{") {
      state_ = State::kTail;
    } else if (enveloped() && (call_.envelope.depth() != 1 || call_.envelope.in_string())) {
      call_.head += marker;
      call_.envelope.take(marker);
      text.skip(marker.size());
    } else {
      open_call(enveloped() ? string_at(json::parse(call_.head + "0}", nullptr, false), "name")
                            : delimited_name(format_, call_.head),
                answer);
      state_ = State::kArguments;
    }
    return true;
  }

  bool read_arguments(Scanner& text, Answer& answer) {
    std::string& arguments = call_.named ? answer.calls.back().arguments : call_.arguments;
    if (!reader_.read(text, {format_.call_end, format_.call_begin, format_.block_end}, arguments)) {
      return false;
    }
    state_ = State::kTail;
    return true;
  }

  bool read_tail(Scanner& text, Answer& answer) {
    const auto [tail, marker] =
        text.peek_until({format_.call_end, format_.call_begin, format_.block_end});
    call_.tail += tail;
    text.skip(tail.size() + (marker == format_.call_end ? marker.size() : 0));
    if (marker.empty() && !text.ended()) return false;
    if (!call_.named) name_whole_call(answer);
    if (call_.named) {
      answer.calls.back().complete = true;
    } else {  // It is no call, but the model's words are not lost.
      answer.content.append(
          trimmed(enveloped() ? call_.head + call_.arguments + call_.tail : call_.arguments));
      answer.content.mark();
    }
    state_ = State::kContent;
    return true;
  }

  void name_whole_call(Answer& answer) {
    std::string arguments = call_.arguments;
    std::string name;
    if (enveloped()) {
      const json envelope =
          json::parse(call_.head + (arguments.empty() ? "" : "0") + call_.tail, nullptr, false);
      name = string_at(envelope, "name");
      if (arguments.empty()) arguments = string_at(envelope, "arguments");
    } else {
      name = delimited_name(format_, call_.head);
    }
    if (arguments.empty()) arguments = "{}";
    if (name.empty() && format_.syntax == Syntax::kNumbered) {
      name = name_by_arguments(*tools_, arguments);
    }
    open_call(std::move(name), answer);
    if (call_.named) answer.calls.back().arguments = std::move(arguments);
  }

  void open_call(std::string name, Answer& answer) {
    call_.named = !name.empty();
    if (call_.named) answer.calls.push_back({.name = std::move(name)});
  }

  const ToolFormat& format_;
  std::shared_ptr<const std::vector<ToolSignature>> tools_;
  State state_ = State::kContent;
  Parts call_;
  JsonArgumentReader reader_;
};

}  // namespace

std::unique_ptr<CallParser> make_json_call_parser(
    const ToolFormat& format, std::shared_ptr<const std::vector<ToolSignature>> tools) {
  return std::make_unique<JsonCallParser>(format, std::move(tools));
}

}  // namespace shoal
