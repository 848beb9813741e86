#include "apps/bench/bench_file.h"

#include <cmath>
#include <ranges>

#include "apps/shared/read_json.h"
#include "base/text_file.h"
#include "base/trim.h"

namespace shoal::client {
namespace {

using nlohmann::json;

constexpr int kMostDepth = 64;
constexpr const char* kHowToWrite =
    R"(write one object a line, such as {"prompt": "Hello", "max_tokens": 32}, or give ShareGPT's JSON)";

// The first of `keys` that the row has.
const json* first_of(const json& row, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (row.contains(key) && !row[key].is_null()) return &row[key];
  }
  return nullptr;
}

void take_length(const json& row, BenchRequest& request) {
  const json* length =
      first_of(row, {"max_tokens", "max_completion_tokens", "max_new_tokens", "output_len"});
  if (length == nullptr) return;
  const double tokens = length->is_number() ? length->get<double>() : 0;
  if (tokens < 1 || tokens > INT32_MAX || tokens != std::floor(tokens)) {
    throw Malformed("its output length is not a whole number from 1 up");
  }
  request.new_tokens = static_cast<int64_t>(tokens);
}

void take_sampling(json sampling, BenchRequest& request) {
  if (!sampling.is_object()) throw Malformed("its sampling_params is not an object");
  if (const json* n = first_of(sampling, {"n"}); n != nullptr && *n != 1) {
    throw Malformed("its n is not 1, and only single replies can be timed");
  }
  take_length(sampling, request);
  for (const char* key : {"max_tokens", "max_completion_tokens", "max_new_tokens", "output_len"}) {
    sampling.erase(key);
  }
  request.sampling = sampling.dump();
}

BenchRequest read_request(const json& row, int64_t usual_output) {
  const json* prompt = first_of(row, {"messages", "prompt", "text", "input_ids"});
  if (prompt == nullptr) {
    throw Malformed("it has no prompt, text, input_ids, messages or conversations");
  }
  BenchRequest request{PromptForm::kText, prompt->dump(), usual_output};
  if (prompt->is_array() && !prompt->empty() && prompt->front().is_object()) {
    request.form = PromptForm::kMessages;
  } else if (!prompt->is_string()) {
    read_tokens(*prompt);
    request.form = PromptForm::kTokens;
  }
  if (const json* sampling = first_of(row, {"sampling_params"})) take_sampling(*sampling, request);
  take_length(row, request);
  return request;
}

// With no tokenizer, a token is taken as four bytes.
int64_t guessed_tokens(std::string_view text) { return (std::ssize(text) + 3) / 4; }

// The first question that has an answer, if there is one and it is short enough.
std::optional<BenchRequest> read_conversation(const json& turns, const FileLengths& lengths) {
  if (!turns.is_array()) throw Malformed("its conversation is not a list of turns");
  const auto text_at = [&](size_t turn) {
    const json* text = first_of(turns[turn], {"value", "content"});
    if (turns[turn].contains("value") && turns[turn]["value"].is_null()) return std::string();
    if (text == nullptr || !text->is_string()) throw Malformed("a turn has no text in value");
    return text->get<std::string>();
  };
  for (size_t turn = 0; turn + 1 < turns.size(); ++turn) {
    const json* speaker = first_of(turns[turn], {"from", "role"});
    if (speaker != nullptr && *speaker != "human" && *speaker != "user") continue;
    const std::string question = text_at(turn);
    const int64_t reply = guessed_tokens(text_at(turn + 1));
    if (trimmed(question).empty() || reply == 0) continue;
    const int64_t output = lengths.fixes_replies ? lengths.usual_output : reply;
    if (guessed_tokens(question) + output > lengths.longest_conversation.value_or(INT64_MAX)) break;
    return BenchRequest{PromptForm::kText, json(question).dump(), output};
  }
  return std::nullopt;
}

}  // namespace

RequestFile read_requests(const std::filesystem::path& file, const FileLengths& lengths) {
  const std::string text = read_text_file(file);
  const bool is_array = trimmed(text).starts_with('[');
  RequestFile found;
  int64_t number = 1;
  // Each row is dropped once it is read, since ShareGPT's one array has hundreds of megabytes.
  const auto take_rows = [&](int depth, json::parse_event_t event, json& row) {
    using enum json::parse_event_t;
    if (depth > kMostDepth) throw Malformed("it is nested too deeply");
    if (depth != (is_array ? 1 : 0) || event == object_start || event == array_start) return true;
    if (const json* turns = first_of(row, {"conversations", "conversation"});
        turns != nullptr && first_of(row, {"messages", "prompt", "text", "input_ids"}) == nullptr) {
      found.has_conversations = true;
      if (auto request = read_conversation(*turns, lengths)) found.requests.push_back(*request);
    } else {
      found.requests.push_back(read_request(row, lengths.usual_output));
    }
    if (is_array) ++number;
    return false;
  };
  const auto read = [&](std::string_view part) {
    read_json([&] { return json::parse(part, take_rows); },
              [&](const std::string& reason) {
                return invalid(fmt::format("{:?}, {} {}: {}", file.string(),
                                           is_array ? "entry" : "line", number, reason),
                               kHowToWrite);
              });
  };
  if (is_array) {
    read(text);
  } else {
    for (const auto part : std::views::split(text, '\n')) {
      if (const auto line = trimmed({part.begin(), part.end()}); !line.empty()) read(line);
      ++number;
    }
  }
  if (!found.requests.empty()) return found;
  if (!found.has_conversations) {
    throw invalid(fmt::format("{:?} is empty", file.string()), kHowToWrite);
  }
  throw invalid(fmt::format("no conversation of {:?} can be used", file.string()),
                "one needs a question and its answer, within any --sharegpt-context-len");
}

}  // namespace shoal::client
