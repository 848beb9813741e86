// Calls whose arguments are one JSON object. Each is a head, the arguments and a tail. The head
// nearly always gives the name, and then the arguments stream. If not, the call waits for its end.
// Whatever else the model writes in a call joins its arguments, or else the content.

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/trim.h"
#include "text/output/call_parser.h"
#include "text/output/envelope.h"
#include "text/output/json_arguments.h"

namespace shoal {
namespace {

using nlohmann::json;
using Syntax = ToolFormat::Syntax;

std::string_view without_leading_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}

bool take_prefix(std::string_view& text, std::string_view prefix) {
  if (prefix.empty() || !text.starts_with(prefix)) return false;
  text = without_leading_blanks(text.substr(prefix.size()));
  return true;
}

// What stands before the first brace of a call that is not enveloped.
struct Head {
  std::string_view before;
  std::string_view id;         // The name, with its number if the format has one.
  bool id_has_ended = false;   // Otherwise the reply may have been cut off in it.
  std::string_view arguments;  // Their start, if they are no object.
};

Head split_head(const ToolFormat& format, std::string_view text) {
  Head head;
  const size_t lead =
      text.substr(0, text.find(trimmed(format.after_name))).find(format.before_name);
  if (lead != std::string_view::npos) {
    head.before = text.substr(0, lead);
    text.remove_prefix(lead + format.before_name.size());
  }
  text = without_leading_blanks(text);
  const size_t end = std::min(text.find_first_of("<`\n"), text.size());
  head.id = trimmed(text.substr(0, end));
  head.id_has_ended = end < text.size();
  head.arguments = without_leading_blanks(text.substr(end));
  // Models mix up the formats of their own family.
  const std::string_view separator =
      format.before_name.substr(std::min(format.before_name.find('<'), format.before_name.size()));
  take_prefix(head.arguments, separator);
  if (!take_prefix(head.arguments, trimmed(format.after_name))) {
    take_prefix(head.arguments, trimmed(format.after_arguments));
  }
  return head;
}

std::string_view name_in(const ToolFormat& format, std::string_view id) {
  if (format.syntax != Syntax::kNumbered) return id;
  const size_t digits = id.find_last_not_of("0123456789") + 1;
  if (digits == 0) return "";  // Some of Kimi's models write only the number.
  return id.substr(0, id[digits - 1] == ':' ? digits - 1 : id.size());
}

// Sets aside text that is part of no call.
void add_stray_text(std::string_view text, Answer& answer) {
  answer.content.append(trimmed(text));
  answer.content.mark();
}

// The tool with the fewest parameters that has one for every argument.
std::string name_by_arguments(const std::vector<ToolSignature>& tools, std::string_view text) {
  const json arguments = json::parse(text, nullptr, false);
  const ToolSignature* best = tools.size() == 1 ? tools.data() : nullptr;
  for (const ToolSignature& tool : tools) {
    const auto given = std::ranges::count_if(
        tool.parameters, [&](const auto& entry) { return arguments.contains(entry.first); });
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
    bool cut_off = false;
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
      if (!text.ended()) return false;
      call_.cut_off = !enveloped() || !call_.envelope.closed();
      state_ = State::kTail;
    } else if (marker != "{") {
      state_ = State::kTail;
    } else if (enveloped() && (call_.envelope.depth() != 1 || call_.envelope.in_string())) {
      call_.head += marker;
      call_.envelope.take(marker);
      text.skip(marker.size());
    } else {
      open_arguments(answer);
      state_ = State::kArguments;
    }
    return true;
  }

  void open_arguments(Answer& answer) {
    if (enveloped()) return open_call(name_before_arguments(call_.head), answer);
    const Head head = split_head(format_, call_.head);
    open_call(std::string(name_in(format_, head.id)), answer);
    if (!call_.named) return;
    add_stray_text(head.before, answer);
    answer.calls.back().arguments = head.arguments;
  }

  bool read_arguments(Scanner& text, Answer& answer) {
    std::string& arguments = call_.named ? answer.calls.back().arguments : call_.arguments;
    if (!reader_.read(text, {format_.call_end, format_.call_begin, format_.block_end}, arguments)) {
      if (!text.ended()) return false;
      call_.cut_off = true;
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
    // The reply may end inside a fixed string.
    const std::string closing = std::string(format_.after_arguments).append(format_.call_end);
    if (call_.named && closing.starts_with(call_.tail)) call_.tail.clear();
    if (enveloped()) {
      close_enveloped(answer);
    } else {
      close_delimited(answer);
    }
    if (call_.named) answer.calls.back().complete = !call_.cut_off;
    state_ = State::kContent;
    return true;
  }

  void close_enveloped(Answer& answer) {
    if (call_.named) {
      const Envelope rest = read_envelope_tail(call_.tail);
      answer.calls.back().arguments += rest.arguments;
      return add_stray_text(rest.stray, answer);
    }
    const std::string whole = call_.head + call_.arguments + call_.tail;
    Envelope envelope = read_whole_envelope(whole);
    open_call(std::move(envelope.name), answer);
    if (!call_.named) return add_stray_text(whole, answer);
    answer.calls.back().arguments = or_no_arguments(envelope.arguments);
    add_stray_text(envelope.stray, answer);
  }

  void close_delimited(Answer& answer) {
    const Head head = split_head(format_, call_.head);
    const std::string unsent =
        call_.named ? call_.tail : std::string(head.arguments) + call_.arguments + call_.tail;
    const std::string_view fence = trimmed(format_.after_arguments);
    const bool is_fenced =
        !fence.empty() && (call_.arguments.empty() || call_.tail.find(fence) != std::string::npos);
    const size_t end = std::min(is_fenced ? unsent.rfind(fence) : unsent.size(), unsent.size());
    std::string_view arguments = std::string_view(unsent).substr(0, end);
    arguments = arguments.substr(0, arguments.find_last_not_of(kBlanks) + 1);

    if (!call_.named) {
      add_stray_text(head.before, answer);
      std::string name(name_in(format_, head.id));
      if (name.empty() && format_.syntax == Syntax::kNumbered && !call_.cut_off) {
        name = name_by_arguments(*tools_, or_no_arguments(arguments));
      }
      if (head.id_has_ended || !call_.cut_off) open_call(std::move(name), answer);
      if (call_.named && arguments.empty() && !call_.cut_off) arguments = "{}";
    }
    if (call_.named) {
      answer.calls.back().arguments += arguments;
    } else if (!call_.cut_off || !format_.before_name.starts_with(call_.head) ||
               !arguments.empty()) {
      add_stray_text(fmt::format("{} {}", head.id, arguments), answer);
    }
    add_stray_text(std::string_view(unsent).substr(std::min(end + fence.size(), unsent.size())),
                   answer);
  }

  std::string or_no_arguments(std::string_view arguments) const {
    return std::string(arguments.empty() && !call_.cut_off ? "{}" : arguments);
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
