// Kimi-K3's calls. Its tags are made of tokens of their own, so from the first of a block on, none
// is taken for prose. The arguments become JSON as they arrive, and any other text joins the
// content.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/trim.h"
#include "text/output/call_parser.h"
#include "text/output/raw_value.h"
#include "text/output/value_end.h"
#include "text/output/xtml.h"

namespace shoal {
namespace {

constexpr std::array<std::string_view, 6> kElements{"tools", "call",     "argument",
                                                    "json",  "response", "message"};
constexpr std::array<std::string_view, 4> kAttributeLeads{"tool=\"", "index=\"", "key=\"",
                                                          "type=\""};
constexpr std::string_view kJsonElementEnd = "<|close|>json<|sep|>";

bool begins_one_of(std::string_view text, const auto& words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return word.starts_with(text); });
}

std::string unescaped_attribute(std::string_view value) {
  std::string text;
  while (!value.empty()) {
    const bool is_quote = value.starts_with("&quot;");
    text += is_quote ? '"' : value.front();
    value.remove_prefix(is_quote ? 6 : value.starts_with("&amp;") ? 5 : 1);
  }
  return text;
}

// What stands between a tag's first token and its last. Its readers take their parts out of it.
class XtmlTag {
 public:
  explicit XtmlTag(std::string_view inside) {
    const std::string_view word = inside.substr(0, inside.find_first_of(kBlanks));
    if (std::ranges::count(kElements, word) > 0) element_ = word;
    rest_ = inside.substr(element_.size());
  }

  const std::string& element() const { return element_; }
  std::string_view rest() const { return trimmed(rest_); }

  // A value with no closing quote runs to the end. One that does not `fit` stays.
  std::optional<std::string> take(std::string_view name, bool (*fits)(std::string_view) = nullptr) {
    const std::string lead = fmt::format(" {}=\"", name);
    const size_t at = rest_.find(lead);
    if (at == std::string::npos) return std::nullopt;
    const size_t begin = at + lead.size();
    const std::string value = rest_.substr(begin, rest_.find('"', begin) - begin);
    if (fits != nullptr && !fits(value)) return std::nullopt;
    rest_.erase(at, lead.size() + value.size() + 1);
    return unescaped_attribute(value);
  }

  std::optional<std::string> take_type() {
    return take("type", [](std::string_view type) {
      return std::ranges::any_of(grammar::kJsonTypes, [&](const grammar::JsonType& known) {
        return known.name.starts_with(type);
      });
    });
  }

 private:
  std::string element_;  // Empty if it is none of the format's.
  std::string rest_;
};

class XtmlCallParser final : public CallParser {
 public:
  XtmlCallParser(const ToolFormat& format, std::shared_ptr<const std::vector<ToolSignature>> tools)
      : format_(format), tools_(std::move(tools)), value_end_(format, *tools_) {}

  bool step(Scanner& text, Answer& answer) override {
    switch (state_) {
      case State::kContent:
        return read_content(text, answer);
      case State::kBetweenTags:
        return read_to_tag(text, answer);
      case State::kTag:
        return read_tag(text, answer);
      case State::kValue:
        return read_value(text, answer.calls.back().arguments);
      case State::kJson:
        break;
    }
    return read_json(text, answer.calls.back().arguments);
  }

 private:
  enum class State { kContent, kBetweenTags, kTag, kValue, kJson };
  // What the open call has held so far.
  enum class Body { kNoCall, kEmpty, kTags, kJson };

  bool read_content(Scanner& text, Answer& answer) {
    const Scanner::Markers tags{format_.block_begin, format_.call_begin};
    const auto [words, tag] = text.peek_until(tags);
    answer.content.append(tag.empty() && text.ended() ? before_cut_tag(words, tags) : words);
    text.skip(words.size());
    if (!tag.empty()) state_ = State::kBetweenTags;
    return !tag.empty();
  }

  bool read_to_tag(Scanner& text, Answer& answer) {
    const auto [words, token] = text.read_until({kXtmlOpen, kXtmlClose});
    answer.content.append(words);
    if (token.empty()) return false;
    answer.content.mark();
    opens_ = token == kXtmlOpen;
    state_ = State::kTag;
    return true;
  }

  bool read_tag(Scanner& text, Answer& answer) {
    const auto [part, end] = text.peek_until({kXtmlSep, kXtmlOpen, kXtmlClose});
    inside_ += part;
    text.skip(part.size() + (end == kXtmlSep ? end.size() : 0));
    if (end.empty() && !text.ended()) return false;
    XtmlTag tag(std::exchange(inside_, {}));
    const bool is_cut = end.empty();
    state_ = State::kBetweenTags;
    if (!opens_) {
      if (!is_cut && tag.element() != "argument" && tag.element() != "json") close_call(answer);
    } else if (tag.element() == "call") {
      open_call(tag, is_cut, answer);
    } else if (tag.element() == "argument" && (body_ == Body::kEmpty || body_ == Body::kTags)) {
      open_argument(tag, is_cut, answer.calls.back().arguments);
    } else if (tag.element() == "json" && body_ == Body::kEmpty) {
      tag.take_type();
      state_ = State::kJson;
    }
    const std::string_view rest = tag.rest();
    if (!is_cut || !(begins_one_of(rest, kElements) || begins_one_of(rest, kAttributeLeads)))
      answer.content.append(rest);
    answer.content.mark();
    return true;
  }

  void open_call(XtmlTag& tag, bool is_cut, Answer& answer) {
    close_call(answer);
    std::string name = tag.take("tool").value_or("");
    tag.take("index", [](std::string_view index) {
      return index.find_first_not_of("0123456789") == std::string_view::npos;
    });
    if (is_cut || name.empty()) return answer.content.append(name);
    const auto tool = std::ranges::find(*tools_, name, &ToolSignature::name);
    tool_ = tool == tools_->end() ? nullptr : &*tool;
    answer.calls.push_back({.name = std::move(name)});
    body_ = Body::kEmpty;
  }

  void close_call(Answer& answer) {
    const Body body = std::exchange(body_, Body::kNoCall);
    if (body == Body::kNoCall) return;
    ToolCall& call = answer.calls.back();
    if (body != Body::kJson) call.arguments += body == Body::kEmpty ? "{}" : "}";
    call.complete = true;
  }

  void open_argument(XtmlTag& tag, bool is_cut, std::string& arguments) {
    const std::optional<std::string> key = tag.take("key");
    if (!key) return;
    const std::optional<std::string> type = tag.take_type();
    arguments += std::exchange(body_, Body::kTags) == Body::kEmpty ? "{\"" : ", \"";
    arguments += json_escaped(*key);
    if (is_cut) return;
    arguments += "\": ";
    value_.emplace(type ? stated_type(type == "string") : type_of_argument(tool_, *key), false,
                   arguments);
    state_ = State::kValue;
  }

  bool read_value(Scanner& text, std::string& arguments) {
    if (!value_) return false;
    const auto [part, is_over] = value_end_.read(text, tool_);
    const bool is_cut = !is_over && text.ended();
    value_->add(is_cut ? before_cut_tag(part, {format_.tags->end}) : part, arguments);
    if (is_cut) value_->cut_off(arguments);
    if (!is_over) return false;
    value_->close(arguments);
    state_ = State::kBetweenTags;
    return true;
  }

  // The prompt shows arguments in this way if they are no object, so the model may write them so.
  bool read_json(Scanner& text, std::string& arguments) {
    const Scanner::Markers ends{kJsonElementEnd, format_.call_end};
    const auto [words, end] = text.peek_until(ends);
    arguments += end.empty() && text.ended() ? before_cut_tag(words, ends) : words;
    text.skip(words.size());
    if (!arguments.empty()) body_ = Body::kJson;
    if (!end.empty()) state_ = State::kBetweenTags;
    return !end.empty();
  }

  const ToolFormat& format_;
  std::shared_ptr<const std::vector<ToolSignature>> tools_;
  ValueEnd value_end_;

  State state_ = State::kContent;
  bool opens_ = false;  // These two are of the tag being read.
  std::string inside_;

  // Of the open call.
  const ToolSignature* tool_ = nullptr;  // Null for one that the request does not list.
  Body body_ = Body::kNoCall;
  std::optional<RawValue> value_;
};

}  // namespace

std::unique_ptr<CallParser> make_xtml_call_parser(
    const ToolFormat& format, std::shared_ptr<const std::vector<ToolSignature>> tools) {
  return std::make_unique<XtmlCallParser>(format, std::move(tools));
}

}  // namespace shoal
