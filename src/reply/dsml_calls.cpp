// DeepSeek-V3.2's calls. The arguments are tags, which become JSON as they arrive:
//
//   <｜DSML｜invoke name="NAME">
//   <｜DSML｜parameter name="KEY" string="true">raw text</｜DSML｜parameter>
//   <｜DSML｜parameter name="KEY" string="false">JSON</｜DSML｜parameter>
//   </｜DSML｜invoke>

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/trim.h"
#include "reply/call_parser.h"
#include "reply/json_arguments.h"

namespace shoal {
namespace {

constexpr std::string_view kParameterEnd = "</｜DSML｜parameter>";

// Byte by byte, so that a piece may end inside a character.
std::string escaped(std::string_view text) {
  constexpr std::string_view kSpecial = "\"\\\n\r\t\b\f";
  constexpr std::string_view kLetters = "\"\\nrtbf";
  std::string out;
  for (const char c : text) {
    if (const size_t at = kSpecial.find(c); at != std::string_view::npos) {
      out += {'\\', kLetters[at]};
    } else if (static_cast<unsigned char>(c) < ' ') {
      out += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      out += c;
    }
  }
  return out;
}

std::string_view attribute(std::string_view tag, std::string_view name) {
  const std::string lead = fmt::format(" {}=\"", name);
  const size_t at = tag.find(lead);
  if (at == std::string_view::npos) return {};
  tag.remove_prefix(at + lead.size());
  return tag.substr(0, tag.find('"'));
}

class DsmlCallParser final : public CallParser {
 public:
  bool step(Scanner& text, Answer& answer) override {
    switch (state_) {
      case State::kBetweenTags:
        return read_between_tags(text, answer);
      case State::kTag:
        return read_tag(text, answer);
      case State::kStringValue:
      case State::kJsonValue:
        return read_value(text, answer.calls.back().arguments);
      case State::kJsonBody:
        break;
    }
    if (!reader_.read(text, {kDsmlOpen, kDsmlClose}, answer.calls.back().arguments)) return false;
    state_ = State::kBetweenTags;
    return true;
  }

 private:
  enum class State { kBetweenTags, kTag, kStringValue, kJsonValue, kJsonBody };
  // What the open call has held so far.
  enum class Body { kNoCall, kEmpty, kParameters, kJson };

  bool read_between_tags(Scanner& text, Answer& answer) {
    const auto [words, marker] =
        text.peek_until({kDsmlOpen, kDsmlClose, body_ == Body::kEmpty ? "{" : ""});
    if (body_ == Body::kNoCall) answer.content.append(words);
    text.skip(words.size());
    if (marker.empty()) return false;
    if (marker == "{") {
      body_ = Body::kJson;
      state_ = State::kJsonBody;
    } else {
      answer.content.mark();
      text.skip(marker.size());
      held_ = marker == kDsmlClose ? "/" : "";
      state_ = State::kTag;
    }
    return true;
  }

  bool read_tag(Scanner& text, Answer& answer) {
    const auto [tag, end] = text.read_until({">"});
    held_ += tag;
    if (end.empty()) return false;
    state_ = State::kBetweenTags;
    if (held_.starts_with("parameter")) {
      if (body_ == Body::kEmpty || body_ == Body::kParameters) open_parameter(answer.calls.back());
    } else if (!held_.starts_with("/parameter")) {
      if (body_ != Body::kNoCall) close_call(answer.calls.back());
      const std::string_view name = attribute(held_, "name");
      if (held_.starts_with("invoke") && !name.empty()) {
        answer.calls.push_back({.name = std::string(name)});
        body_ = Body::kEmpty;
      }
    }
    held_.clear();
    return true;
  }

  void open_parameter(ToolCall& call) {
    const bool is_string = attribute(held_, "string") == "true";
    call.arguments += fmt::format("{}\"{}\": {}", body_ == Body::kEmpty ? "{" : ", ",
                                  escaped(attribute(held_, "name")), is_string ? "\"" : "");
    body_ = Body::kParameters;
    state_ = is_string ? State::kStringValue : State::kJsonValue;
  }

  bool read_value(Scanner& text, std::string& arguments) {
    const auto [value, end] = text.read_until({kParameterEnd});
    if (state_ == State::kStringValue) {
      arguments += escaped(value);
      if (!end.empty()) arguments += '"';
    } else {
      held_ += value;
      if (!end.empty()) arguments += as_json(trimmed(held_));
    }
    if (!end.empty()) state_ = State::kBetweenTags;
    return !end.empty();
  }

  // The library would pass over a byte order mark, and stop at a NUL.
  static std::string as_json(std::string_view value) {
    const bool valid = !value.starts_with('\xEF') && value.find('\0') == std::string_view::npos &&
                       nlohmann::json::accept(value);
    return valid ? std::string(value) : '"' + escaped(value) + '"';
  }

  void close_call(ToolCall& call) {
    if (body_ != Body::kJson) call.arguments += body_ == Body::kEmpty ? "{}" : "}";
    call.complete = true;
    body_ = Body::kNoCall;
  }

  State state_ = State::kBetweenTags;
  Body body_ = Body::kNoCall;
  std::string held_;  // The tag or the JSON value being read.
  JsonArgumentReader reader_;
};

}  // namespace

std::unique_ptr<CallParser> make_dsml_call_parser() { return std::make_unique<DsmlCallParser>(); }

}  // namespace shoal
