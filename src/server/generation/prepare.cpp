#include "server/generation/prepare.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "server/generation/chat_prompt.h"
#include "server/generation/tool_use.h"

namespace shoal::api {
namespace {

// Each sequence holds its own copy of these, so they are limited over a whole request.
constexpr int64_t kMaxPromptTokens = 1 << 24;
constexpr int64_t kMaxPromptScores = 1 << 22;
constexpr int64_t kMaxStopBytes = 1 << 20;
constexpr int64_t kMaxBatchGrammarBytes = 64 * kMaxGrammarBytes;
constexpr int64_t kCountedExcess = 1 << 16;  // Of a prompt that is too long, for the message.

// What a sequence holds, here and in the engine and its scheduler.
constexpr int64_t kSequenceBytes = 4 * kKiB;
constexpr int64_t kBytesPerPromptToken = 16;
constexpr int64_t kBytesPerBias = 96;
constexpr int64_t kBytesPerStopByte = 96;
constexpr int64_t kBytesPerPatternByte = 512;  // Compiled once for a prompt's choices.
constexpr int64_t kBytesPerOutputToken = 24;
constexpr int64_t kMaxPromptExpertBytes = 512 * kMiB;  // One message carries them.
constexpr int64_t kCopiesOfExperts = 5;    // A list that grows by doubling, its base64, and JSON.
constexpr int64_t kScoredInAdvance = 512;  // Tokens of output.
constexpr int64_t kCopiesOfText = 6;  // The whole and its parts, which grow by doubling, and JSON.

int64_t score_bytes(int64_t positions, int64_t scores_per_position) {
  constexpr int64_t kPositionBytes = 2 * sizeof(PositionScores) + 32;
  return positions * (kPositionBytes + scores_per_position * int64_t{sizeof(TokenLogprob)});
}

Error out_of_range(const Named<int64_t>& given, int64_t least, int64_t most) {
  return invalid_field(given.field, fmt::format("must be a whole number from {} to {}, not {}",
                                                least, most, given.value));
}

void charge(int64_t& spent, int64_t more, int64_t limit, const std::string& field,
            const char* what) {
  spent += more;
  if (spent <= limit) return;
  throw invalid_field(
      field,
      fmt::format("brings the request, over all of its choices, past the limit of {} {}; split it",
                  limit, what));
}

int64_t bytes_of(const std::vector<std::string>& texts) {
  int64_t bytes = 0;
  for (const std::string& text : texts) bytes += std::ssize(text);
  return bytes;
}

class Preparer {
 public:
  Preparer(const Service& service, const GenerationRequest& request, MemoryClaim memory)
      : service_(service),
        options_(service.options),
        request_(request),
        request_bytes_(memory.bytes()),
        result_{{}, request.stream, request.request_id, request.left_out, std::move(memory)} {}

  void add(Prompt& prompt) {
    const OutputSettings& output = *prompt.output;
    const auto shared = std::make_shared<PreparedPrompt>();
    shared->text_options = output.text;
    shared->stream_interval = output.stream_interval;
    SequenceRequest common;
    common.grammar = tokenize(prompt, *shared);
    if (prompt.scores_from.value > std::ssize(shared->tokens)) {
      throw out_of_range(prompt.scores_from, -1, std::ssize(shared->tokens));
    }
    shared->logprobs = prompt.logprobs;
    if (shared->logprobs && prompt.scores_from.value >= 0) {
      shared->logprobs->prompt_start = prompt.scores_from.value;
    }
    SamplingParams& sampling = common.request.sampling = output.sampling;
    fit(prompt, shared->tokens, sampling);
    // Once a grammar is complete, an end token may be all that it allows.
    if (!output.ignore_eos || common.grammar) {
      sampling.stop_tokens.insert(sampling.stop_tokens.end(), options_.eos_tokens.begin(),
                                  options_.eos_tokens.end());
    }
    common.request.experts_from = shared->experts_from = prompt.experts_from;
    check_limits(prompt, *shared);
    claim_memory(output, *shared, sampling.max_new_tokens);

    common.id = prompt.id;
    common.request.prompt = shared->tokens;
    common.request.logprobs = shared->logprobs;
    common.adapter = prompt.adapter;
    // A user's salt is UTF-8, which never has this byte.
    common.request.cache_salt =
        (prompt.adapter ? '\xFF' + prompt.adapter->identity : "") + prompt.cache_salt;
    common.request.priority = request_.priority;
    common.text = shared->text_options;
    common.prompt = shared;
    common.group = request_.group;
    for (int64_t i = 0; i < output.choices.value; ++i) {
      if (!request_.bootstrap.empty())
        common.bootstrap = request_.bootstrap[result_.sequences.size()];
      // The first choice is what the same seed gives alone.
      const uint64_t offset = i == 0 ? 0 : mix_bits(i);
      sampling.seed = output.seed ? *output.seed + offset : service_.fresh_seed();
      result_.sequences.push_back(common);
    }
  }

  PreparedRequest take() {
    result_.memory.resize(lasting_bytes(), "the request");
    return std::move(result_);
  }

 private:
  using GrammarSourcePtr = std::shared_ptr<const GrammarSource>;

  int64_t lasting_bytes() const { return result_.fixed_bytes + score_bytes_; }

  // Fills in the prompt's tokens, and gives the grammar that follows them, if there is one.
  GrammarSourcePtr tokenize(Prompt& prompt, PreparedPrompt& prepared) {
    auto& [content, field] = prompt.content;
    const std::optional<Constraint>& constraint = prompt.output->constraint;
    if (auto* chat = std::get_if<Conversation>(&content)) {
      RenderedChat rendered = render_chat(service_, *chat, field, constraint);
      prepared.tokens =
          chat->tokens.empty() ? encode(rendered.prompt, false, prompt) : std::move(chat->tokens);
      prepared.text_options.shown_special_tokens = std::move(rendered.markers);
      prepared.syntax = std::move(rendered.syntax);
      std::optional<Constraint> of_content = constraint;
      if (of_content) {
        of_content->pattern =
            closed_content(*prepared.syntax->format.tags, std::move(of_content->pattern));
      }
      const std::optional<Constraint> whole = with_calls(*chat, std::move(of_content));
      return whole ? grammar_of(*whole, prepared.syntax->format.reasoning) : nullptr;
    }
    if (auto* text = std::get_if<std::string>(&content)) {
      if (prompt.keep_text) prepared.text = *text;
      prepared.tokens = encode(MarkedText(std::move(*text)), true, prompt);
    } else {
      prepared.tokens = std::move(std::get<std::vector<TokenId>>(content));
    }
    if (!constraint) return nullptr;
    const ReasoningStart start = reasoning_after(prepared.tokens, prompt.require_reasoning);
    GrammarSourcePtr& grammar = grammars_[{&*constraint, start}];
    if (!grammar) grammar = grammar_of(*constraint, start);
    return grammar;
  }

  std::vector<TokenId> encode(const MarkedText& text, bool add_special_tokens,
                              const Prompt& prompt) {
    const std::string& field = prompt.content.field;
    const Tokenizer& tokenizer = service_.tokenizer_for(field);
    const int64_t longest = service_.longest_request();
    if (!options_.truncate_prompts && std::ssize(text) > longest * service_.longest_token_bytes) {
      throw too_long(field, fmt::format("the prompt has {} bytes; shorten it", text.size()));
    }
    EncodeLimits limits;
    limits.tokens = 2 * longest + kCountedExcess;
    limits.will_use = [&](int64_t bytes) {
      result_.memory.resize(request_bytes_ + lasting_bytes() + bytes, "tokenising the prompt");
    };
    std::vector<TokenId> ids = tokenizer.encode(text, add_special_tokens, limits,
                                                service_.token_path(prompt.cache_salt, true));
    if (ids.empty()) throw invalid_field(field, "must not be empty");
    if (std::ssize(ids) > limits.tokens && !options_.truncate_prompts) {
      throw too_long(field, fmt::format("the prompt alone has over {}; shorten it", limits.tokens));
    }
    if (const TokenId id = std::ranges::max(ids); id >= options_.vocab) {
      throw invalid_field(field, fmt::format("holds token {}, but the model knows only {} tokens",
                                             id, options_.vocab));
    }
    return ids;
  }

  // After a prompt that is taken as it is, a constraint waits for </think> only if the request
  // requires reasoning, or the prompt ends with <think>.
  ReasoningStart reasoning_after(std::span<const TokenId> prompt, bool required) const {
    if (options_.replies.reasoning_format == nullptr || !service_.tokenizer) {
      return ReasoningStart::kNever;
    }
    return reasoning_start_after(tail_of(*service_.tokenizer, prompt))
        .value_or(required ? ReasoningStart::kInside : ReasoningStart::kNever);
  }

  // Makes the answer, which follows any reasoning, keep to the constraint.
  GrammarSourcePtr grammar_of(const Constraint& constraint, ReasoningStart reasoning) {
    const std::string& field = constraint.field;
    if (!service_.grammars) {
      throw invalid_field(field, "needs a tokenizer, and the server has --skip-tokenizer-init");
    }
    const ReasoningFormat* format = options_.replies.reasoning_format;
    const ReplyTags& tags = reply_tags_of(format, options_.replies.tool_format);
    const OutputParsing parsing{reasoning,
                                format != nullptr ? format->also_end : "",
                                constraint.forces_a_call,
                                constraint.finds_calls_in_reasoning,
                                constraint.tools,
                                &tags};
    const std::string_view also_end = parsing.also_ends_reasoning;
    const bool is_free = reasoning != ReasoningStart::kNever && !also_end.empty() &&
                         constraint.free_until.starts_with(also_end);
    std::string text =
        http::to_text(is_free ? through_reasoning(tags, constraint.pattern)
                              : after_reasoning(reasoning, also_end, tags, constraint.pattern));
    if (std::ssize(text) > kMaxGrammarBytes) {
      throw invalid_field(field, fmt::format("makes a grammar of {} bytes, and the limit is {}",
                                             text.size(), kMaxGrammarBytes));
    }
    charge(grammar_bytes_, std::ssize(text), kMaxBatchGrammarBytes, field, "bytes of grammars");
    result_.fixed_bytes += std::ssize(text);
    return std::make_shared<const GrammarSource>(std::move(text), field, parsing);
  }

  // Clients search for the words up to the number.
  http::ContextOverflow too_long(const std::string& field, const std::string& needs) const {
    const bool is_pool = options_.kv_tokens < options_.context_length;
    return http::ContextOverflow(invalid_field(
        field,
        fmt::format("is too large. This model's maximum context length is {} tokens{}, and {}",
                    service_.longest_request(),
                    is_pool ? " (the KV pool's size; see --max-total-tokens)" : "", needs)));
  }

  // Sets the output's limits, and makes prompt and output fit together.
  void fit(const Prompt& prompt, std::vector<TokenId>& tokens, SamplingParams& sampling) const {
    const OutputSettings& output = *prompt.output;
    const int64_t wanted = output.max_tokens.value.value_or(output.usual_max_tokens);
    const int64_t limit = service_.longest_request();
    const int64_t longest_prompt = limit - std::min<int64_t>(wanted, 1);
    const bool truncate = options_.truncate_prompts && longest_prompt > 0;
    if (std::ssize(tokens) > longest_prompt) {
      if (!truncate) {
        throw too_long(prompt.content.field,
                       fmt::format("the prompt alone has {}; shorten it", tokens.size()));
      }
      tokens.resize(longest_prompt);
    }
    tokens.shrink_to_fit();
    const int64_t room = limit - std::ssize(tokens);
    if (output.max_tokens.value && wanted > room && !truncate) {
      throw too_long(
          output.max_tokens.field,
          fmt::format("the request needs {} ({} in the prompt and {} in the output); ask "
                      "for at most {}",
                      std::ssize(tokens) + wanted, tokens.size(), wanted, room));
    }
    sampling.max_new_tokens = std::min(wanted, room);
    sampling.min_new_tokens = output.min_tokens.value;
    if (sampling.min_new_tokens > sampling.max_new_tokens) {
      throw out_of_range(output.min_tokens, 0, sampling.max_new_tokens);
    }
  }

  // A truncated prompt may end before the start.
  static int64_t scored_positions(const PreparedPrompt& prompt) {
    if (!prompt.logprobs || !prompt.logprobs->prompt_start) return 0;
    return std::max<int64_t>(std::ssize(prompt.tokens) - *prompt.logprobs->prompt_start, 0);
  }

  int64_t prompt_expert_bytes(const PreparedPrompt& prompt) const {
    const int64_t length = std::ssize(prompt.tokens);
    return (length - prompt.experts_from.value_or(length)) * options_.experts_per_token *
           int64_t{sizeof(int32_t)};
  }

  void check_limits(const Prompt& prompt, const PreparedPrompt& prepared) {
    if (const int64_t bytes = prompt_expert_bytes(prepared);
        bytes < 0 || bytes > kMaxPromptExpertBytes) {
      const int64_t length = std::ssize(prepared.tokens);
      const int64_t most =
          kMaxPromptExpertBytes / options_.experts_per_token / int64_t{sizeof(int32_t)};
      throw out_of_range({*prepared.experts_from, "routed_experts_start_len"},
                         std::max<int64_t>(length - most, 0), length);
    }
    const OutputSettings& output = *prompt.output;
    const std::string& field = prompt.content.field;
    const int64_t count = output.choices.value;
    charge(prompt_tokens_, count * std::ssize(prepared.tokens), kMaxPromptTokens, field,
           "prompt tokens");
    charge(prompt_scores_, count * scored_positions(prepared) * prepared.scores_per_position(),
           kMaxPromptScores, field, "prompt log-probabilities");
    charge(stop_bytes_, count * bytes_of(output.text.stop), kMaxStopBytes, output.stop_field,
           "bytes of stops");
    charge(stop_bytes_, count * bytes_of(output.text.stop_regex), kMaxStopBytes,
           output.stop_regex_field, "bytes of stops");
  }

  // Most outputs end far short of their limit, so they are charged as they come, but for their
  // first log-probabilities.
  void claim_memory(const OutputSettings& output, const PreparedPrompt& prompt,
                    int64_t most_tokens) {
    const TextOptions& text = output.text;
    const int64_t each = kSequenceBytes + std::ssize(prompt.tokens) * kBytesPerPromptToken +
                         std::ssize(output.sampling.logit_bias) * kBytesPerBias +
                         (bytes_of(text.stop) + bytes_of(text.stop_regex)) * kBytesPerStopByte;
    result_.fixed_bytes += output.choices.value * each +
                           bytes_of(text.stop_regex) * kBytesPerPatternByte +
                           (prompt.text ? std::ssize(*prompt.text) : 0);
    score_bytes_ += output.choices.value * prompt_expert_bytes(prompt) * kCopiesOfExperts;
    if (prompt.logprobs) {
      const auto scores_for = [&](int64_t tokens) {
        return output.choices.value *
               score_bytes(scored_positions(prompt) + tokens, prompt.scores_per_position());
      };
      score_bytes_ += scores_for(std::min(most_tokens, +kScoredInAdvance));
      if (output.max_tokens.value) asked_score_bytes_ += scores_for(most_tokens);
    }
    if (asked_score_bytes_ > service_.memory.largest_claim()) {
      result_.memory.resize(asked_score_bytes_, "log-probabilities for as many tokens as it asks");
    }
    result_.memory.resize(request_bytes_ + lasting_bytes(), "the request");
  }

  const Service& service_;
  const ServiceOptions& options_;
  const GenerationRequest& request_;
  const int64_t request_bytes_;
  PreparedRequest result_;
  std::map<std::pair<const Constraint*, ReasoningStart>, GrammarSourcePtr> grammars_;
  int64_t prompt_tokens_ = 0;
  int64_t prompt_scores_ = 0;
  int64_t stop_bytes_ = 0;
  int64_t grammar_bytes_ = 0;
  int64_t score_bytes_ = 0;
  int64_t asked_score_bytes_ = 0;  // If every choice ran to the limit that the request names.
};

}  // namespace

PreparedRequest prepare(const Service& service, GenerationRequest request, MemoryClaim memory) {
  Preparer preparer(service, request, std::move(memory));
  for (Prompt& prompt : request.prompts) preparer.add(prompt);
  return preparer.take();
}

int64_t count_prompt_tokens(const Service& service, Named<Prompt::Content> chat,
                            const std::optional<Constraint>& constraint,
                            std::string_view cache_salt, MemoryClaim& memory) {
  const RenderedChat rendered =
      render_chat(service, std::get<Conversation>(chat.value), chat.field, constraint);
  EncodeLimits limits;
  limits.will_use = [&, held = memory.bytes()](int64_t bytes) {
    memory.resize(held + bytes, "tokenising the prompt");
  };
  // A count leaves nothing in the prefix cache, so a client may well send it without its salt.
  const auto cache = service.token_path(cache_salt, false);
  return std::ssize(service.tokenizer->encode(rendered.prompt, false, limits, cache));
}

int64_t held_bytes(const Output& output) {
  int64_t bytes = std::ssize(output.tokens) * kBytesPerOutputToken +
                  std::ssize(output.text) * kCopiesOfText +
                  std::ssize(output.experts) * int64_t{sizeof(int32_t)} * kCopiesOfExperts;
  for (const auto* scores : {&output.scores, &output.prompt_scores}) {
    if (scores->empty()) continue;
    const PositionScores& first = scores->front();
    bytes +=
        score_bytes(std::ssize(*scores), 1 + std::ssize(first.top) + std::ssize(first.requested));
  }
  return bytes;
}

}  // namespace shoal::api
