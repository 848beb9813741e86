// Calls in which each argument has a tag, as ArgumentTags describes. The arguments become JSON as
// they arrive. Other text in a call joins its arguments if it has no tags, and else the content.
//
// Most of these formats' markers can turn up in prose, so one counts only if a call follows it.

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/trim.h"
#include "text/output/call_parser.h"
#include "text/output/json_arguments.h"
#include "text/output/raw_value.h"
#include "text/output/value_end.h"

namespace shoal {
namespace {

constexpr size_t kLongestCallHead = 1024;

// Removes what `lead` and `closer` enclose from a tag, and gives it. With no closer, that is all
// the rest.
std::optional<std::string> take_label(std::string& tag, std::string_view lead,
                                      std::string_view closer) {
  const size_t at = tag.find(lead);
  if (at == std::string::npos) return std::nullopt;
  const size_t begin = at + lead.size();
  const size_t end = closer.empty() ? std::string::npos : tag.find(closer, begin);
  std::string label = tag.substr(begin, end - begin);
  tag.erase(at, lead.size() + label.size() + closer.size());
  return label;
}

bool take_text(std::string& tag, std::string_view text) {
  const size_t at = text.empty() ? std::string::npos : tag.find(text);
  if (at != std::string::npos) tag.erase(at, text.size());
  return at != std::string::npos;
}

// Without the start of a marker that the reply's end has cut.
std::string_view before_cut_marker(std::string_view text, Scanner::Markers markers) {
  const size_t at = text.rfind('<');
  const auto is_cut = [&](std::string_view marker) { return marker.starts_with(text.substr(at)); };
  return at != std::string_view::npos && std::ranges::any_of(markers, is_cut) ? text.substr(0, at)
                                                                              : text;
}

// Or like the start of one. Prose has a space after a tag, or dots between two.
bool looks_like_a_name(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(kBlanks) + 1);
  return text.find_first_of(kBlanks) == std::string_view::npos && !text.starts_with('.');
}

class TaggedCallParser final : public CallParser {
 public:
  TaggedCallParser(const ToolFormat& format,
                   std::shared_ptr<const std::vector<ToolSignature>> tools)
      : format_(format),
        tags_(*format.tags),
        tools_(std::move(tools)),
        value_end_(format, *tools_) {}

  bool step(Scanner& text, Answer& answer) override {
    switch (state_) {
      case State::kContent:
        return read_content(text, answer);
      case State::kBlockStart:
        return read_block_start(text, answer);
      case State::kName:
        return read_name(text, answer);
      case State::kBody:
        return read_body(text, answer);
      case State::kKey:
        return read_key(text, answer);
      case State::kValueStart:
        return skip_padding(text);
      case State::kValue:
        return read_value(text, answer.calls.back().arguments);
      case State::kJsonBody:
        break;
    }
    if (!reader_.read(text, {tags_.begin, format_.call_end, format_.call_begin, format_.block_end},
                      answer.calls.back().arguments)) {
      return false;
    }
    state_ = State::kBody;
    return true;
  }

 private:
  enum class State { kContent, kBlockStart, kName, kBody, kKey, kValueStart, kValue, kJsonBody };
  // What the open call has held so far.
  enum class Body { kEmpty, kTags, kJson };

  bool is_reserved() const { return !tags_.reserved_token.empty(); }

  const ToolSignature* find_tool(std::string_view name) const {
    const auto found = std::ranges::find(*tools_, name, &ToolSignature::name);
    return found == tools_->end() ? nullptr : &*found;
  }

  bool read_content(Scanner& text, Answer& answer) {
    const bool ends_count = in_block_ || is_reserved();
    const Scanner::Markers markers{format_.block_begin, format_.call_begin,
                                   ends_count ? format_.block_end : "",
                                   ends_count ? format_.call_end : ""};
    const auto [words, marker] = text.read_until(markers);
    if (marker.empty()) {
      const std::string_view kept = text.ended() ? before_cut_marker(words, markers) : words;
      const std::string_view cut = words.substr(kept.size());
      const bool is_markup =
          in_block_ || (is_reserved() && cut.find(tags_.reserved_token) != std::string_view::npos);
      answer.content.append(is_markup ? kept : words);
      if (is_markup && !cut.empty()) answer.content.mark();
      return false;
    }
    answer.content.append(words);
    if (marker == format_.call_begin) {
      opening_ += marker;
      state_ = State::kName;
    } else if (marker == format_.block_begin && !is_reserved()) {
      opening_ = marker;
      state_ = State::kBlockStart;
    } else {
      answer.content.mark();
      if (marker != format_.call_end) in_block_ = marker == format_.block_begin;
    }
    return true;
  }

  bool read_block_start(Scanner& text, Answer& answer) {
    opening_ += text.read_blanks();
    if (text.rest().starts_with(format_.call_begin)) {
      text.skip(format_.call_begin.size());
      opening_ += format_.call_begin;
      state_ = State::kName;
      return true;
    }
    if (!format_.call_begin.starts_with(text.rest())) return give_up_call(answer);
    if (text.ended()) {
      text.skip(text.rest().size());
      answer.content.mark();
    }
    return false;
  }

  bool give_up_call(Answer& answer) {
    answer.content.append(std::exchange(opening_, {}).append(std::exchange(tag_, {})));
    state_ = State::kContent;
    return true;
  }

  // The name is in a tag, or else it runs up to the first argument or the call's end.
  bool read_name(Scanner& text, Answer& answer) {
    const size_t bracket = format_.after_name.find('>');
    const bool in_tag = bracket != std::string_view::npos;
    const auto [part, end] = in_tag ? text.peek_until({">", "<"})
                                    : text.peek_until({tags_.begin, format_.call_end, "<"});
    tag_ += part;
    text.skip(part.size());
    if (tag_.size() > kLongestCallHead) return give_up_call(answer);
    if (end.empty() && !text.ended()) return false;

    std::string rest = tag_;
    const std::string label =
        take_label(rest, format_.before_name, format_.after_name.substr(0, in_tag ? bracket : 0))
            .value_or("");
    const std::string_view name = trimmed(label);
    tool_ = find_tool(name);
    const bool is_call = end == tags_.begin || starts_a_call(label);
    const bool is_cut =
        end.empty() || (!in_tag && text.ended() && end == "<" &&
                        before_cut_marker(text.rest(), {tags_.begin, format_.call_end}).empty());
    if (!is_call || (!is_cut && (end == "<" || name.empty()))) return give_up_call(answer);

    answer.content.mark();
    if (is_cut) {
      text.skip(text.rest().size());
      answer.content.append(name);
      if (format_.before_name.starts_with(rest)) rest.clear();
      state_ = State::kContent;
    } else {
      if (in_tag) text.skip(end.size());
      open_call(name, answer);
    }
    set_aside(rest, answer);
    opening_.clear();
    tag_.clear();
    return true;
  }

  // Outside a block, it takes the name of one of the tools.
  bool starts_a_call(std::string_view label) const {
    if (is_reserved() || tool_ != nullptr) return true;
    const bool lacks_block =
        !format_.block_begin.empty() && !in_block_ && opening_ == format_.call_begin;
    return !lacks_block && looks_like_a_name(label);
  }

  void open_call(std::string_view name, Answer& answer) {
    answer.calls.push_back({.name = std::string(name)});
    in_block_ = !format_.block_end.empty();
    body_ = Body::kEmpty;
    state_ = State::kBody;
  }

  // What a tag holds besides the format's own words.
  static void set_aside(std::string_view rest, Answer& answer) {
    if (trimmed(rest) != "/") answer.content.append(trimmed(rest));
    answer.content.mark();
  }

  bool read_body(Scanner& text, Answer& answer) {
    const Scanner::Markers markers{tags_.begin,
                                   format_.call_end,
                                   format_.call_begin,
                                   format_.block_begin,
                                   format_.block_end,
                                   body_ == Body::kTags ? tags_.end : "",
                                   body_ == Body::kEmpty ? "{" : ""};
    const auto [words, marker] = text.peek_until(markers);
    loose_ += marker.empty() && text.ended() ? before_cut_marker(words, markers) : words;
    text.skip(words.size());
    if (marker.empty()) {
      if (text.ended()) place_loose_text(answer);
      return false;
    }
    if (marker == "{") {
      loose_.erase(0, loose_.find_first_not_of(kBlanks));
      answer.calls.back().arguments = std::exchange(loose_, {});
      body_ = Body::kJson;
      state_ = State::kJsonBody;
    } else if (marker == tags_.begin) {
      text.skip(marker.size());
      state_ = State::kKey;
    } else if (marker == tags_.end) {
      text.skip(marker.size());
    } else {
      if (marker == format_.call_end) text.skip(marker.size());
      close_call(answer);
    }
    return true;
  }

  void place_loose_text(Answer& answer) {
    loose_.erase(loose_.find_last_not_of(kBlanks) + 1);
    if (body_ == Body::kTags) {
      answer.content.append(trimmed(loose_));
      answer.content.mark();
    } else if (!loose_.empty()) {
      answer.calls.back().arguments += body_ == Body::kJson ? loose_ : trimmed(loose_);
      body_ = Body::kJson;
    }
    loose_.clear();
  }

  void close_call(Answer& answer) {
    place_loose_text(answer);
    ToolCall& call = answer.calls.back();
    if (body_ != Body::kJson) call.arguments += body_ == Body::kEmpty ? "{}" : "}";
    call.complete = true;
    state_ = State::kContent;
  }

  bool read_key(Scanner& text, Answer& answer) {
    const auto [part, end] = text.peek_until({tags_.value_begin, tags_.begin, format_.call_end});
    tag_ += part;
    text.skip(part.size());
    if (end.empty() && !text.ended()) return false;
    const std::string tag = std::exchange(tag_, {});
    const std::string_view closer = trimmed(tags_.after_key);
    std::string rest(end.empty() ? before_cut_marker(tag, {closer, tags_.value_begin}) : tag);
    const std::optional<std::string> key = take_label(rest, tags_.before_key, closer);
    state_ = State::kBody;
    if (end.empty() && !key && tags_.before_key.starts_with(rest)) return true;
    if (!key || body_ == Body::kJson || (!end.empty() && end != tags_.value_begin)) {
      loose_.append(tags_.begin).append(tag);
      return true;
    }

    const bool is_first = std::exchange(body_, Body::kTags) == Body::kEmpty;
    place_loose_text(answer);
    const std::string_view name = is_parameter(trimmed(*key)) ? trimmed(*key) : *key;
    std::string& arguments = answer.calls.back().arguments;
    arguments += (is_first ? "{\"" : ", \"") + json_escaped(name);
    if (end.empty()) {
      if (tags_.string_type.starts_with(rest) || tags_.json_type.starts_with(rest)) rest.clear();
    } else {
      text.skip(end.size());
      arguments += "\": ";
      value_.emplace(take_type(rest, name), tags_.python_words, arguments);
      state_ = State::kValueStart;
    }
    set_aside(rest, answer);
    return true;
  }

  bool is_parameter(std::string_view key) const {
    return tool_ != nullptr && tool_->parameters.contains(key);
  }

  // What the tag says, or else the tool's schema.
  const ArgumentType& take_type(std::string& tag, std::string_view key) const {
    if (take_text(tag, tags_.string_type)) return stated_type(true);
    if (take_text(tag, tags_.json_type)) return stated_type(false);
    return type_of_argument(tool_, key);
  }

  bool skip_padding(Scanner& text) {
    if (text.rest().size() < tags_.padding.size() && !text.ended()) return false;
    if (text.rest().starts_with(tags_.padding)) text.skip(tags_.padding.size());
    state_ = State::kValue;
    return true;
  }

  bool read_value(Scanner& text, std::string& arguments) {
    if (!value_) return false;
    const auto [part, is_over] = value_end_.read(text, tool_);
    value_->add(part, arguments);
    if (is_over) {
      value_->close(arguments);
      state_ = State::kBody;
    } else if (text.ended()) {
      value_->cut_off(arguments);
    }
    return is_over;
  }

  const ToolFormat& format_;
  const ArgumentTags& tags_;
  std::shared_ptr<const std::vector<ToolSignature>> tools_;
  ValueEnd value_end_;
  JsonArgumentReader reader_;

  State state_ = State::kContent;
  bool in_block_ = false;
  std::string opening_;  // The markers before a name, which may yet prove to be prose.
  std::string tag_;      // The inside of the one being read.

  // Of the open call.
  const ToolSignature* tool_ = nullptr;  // Null for one that the request does not list.
  Body body_ = Body::kEmpty;
  std::string loose_;  // Text between its tags.
  std::optional<RawValue> value_;
};

}  // namespace

std::unique_ptr<CallParser> make_tagged_call_parser(
    const ToolFormat& format, std::shared_ptr<const std::vector<ToolSignature>> tools) {
  return std::make_unique<TaggedCallParser>(format, std::move(tools));
}

}  // namespace shoal
