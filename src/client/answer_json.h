#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "base/error.h"
#include "base/json_error.h"
#include "client/answer.h"

// What a server's reply and a record have in common.
namespace shoal::client {

// JSON that parses, but holds the wrong thing.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Gives `read()`. If that meets bad JSON, throws the Error that `explain` makes of the reason.
template <class Read, class Explain>
auto read_json(const Read& read, const Explain& explain) {
  try {
    return read();
  } catch (const nlohmann::json::exception& error) {
    throw explain(json_error_reason(error.what()));
  } catch (const Malformed& error) {
    throw explain(error.what());
  }
}

inline TokenId read_token(const nlohmann::json& id) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX) {
    throw Malformed("a token id is not a whole number from 0 up");
  }
  return id.get<TokenId>();
}

inline std::vector<TokenId> read_tokens(const nlohmann::json& ids) {
  if (!ids.is_array() || ids.empty()) throw Malformed("a list of tokens is missing or empty");
  std::vector<TokenId> tokens;
  for (const nlohmann::json& id : ids) tokens.push_back(read_token(id));
  return tokens;
}

// `entry` is [logprob, id, ...]. Servers write NaN and infinity as null.
inline ScoredToken read_scored_token(const nlohmann::json& entry) {
  if (!entry.at(0).is_number()) throw Malformed("a log-probability is not a finite number");
  return {.token = read_token(entry.at(1)), .logprob = entry.at(0).get<double>()};
}

inline Prediction read_prediction(const nlohmann::json& actual, const nlohmann::json& top) {
  if (!top.is_array() || top.empty()) throw Malformed("a position lists no likeliest tokens");
  Prediction prediction;
  prediction.actual = read_scored_token(actual);
  for (const nlohmann::json& entry : top) prediction.top.push_back(read_scored_token(entry));
  std::ranges::sort(prediction.top, {}, [](const ScoredToken& entry) {
    return std::pair(-entry.logprob, entry.token);
  });
  return prediction;
}

// Throws unless the predictions cover exactly the prompt's tokens and the new ones.
inline void check_complete(const Answer& answer) {
  const auto& [prompt, predictions] = answer;
  const int64_t generated = std::ssize(predictions) + 1 - std::ssize(prompt.tokens);
  if (generated < 1 || generated != prompt.new_tokens) {
    throw Malformed(fmt::format("{} positions are scored for a prompt of {} tokens and {} new ones",
                                predictions.size(), prompt.tokens.size(), prompt.new_tokens));
  }
  for (size_t i = 1; i < prompt.tokens.size(); ++i) {
    if (predictions[i - 1].actual.token != prompt.tokens[i]) {
      throw Malformed(fmt::format("the token scored at position {} is not the prompt's", i));
    }
  }
}

}  // namespace shoal::client
