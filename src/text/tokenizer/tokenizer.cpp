#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/gguf_header.h"
#include "text/tokenizer/encoder.h"
#include "text/tokenizer/tokenizer_config.h"
#include "text/tokenizer/tokenizer_model.h"
#include "text/tokenizer/unicode.h"

namespace shoal {
namespace {

constexpr int64_t kMaxTextBytes = 256 * kMiB;

}  // namespace

Tokenizer::Tokenizer(TokenizerModel model) {
  model.word_ends = WordEnds(model.splits, model.add_prefix_space, model.last_split);
  model_ = std::make_shared<const TokenizerModel>(std::move(model));
}

Tokenizer Tokenizer::load(const std::filesystem::path& folder) {
  if (is_gguf_file(folder)) return Tokenizer(read_gguf_vocabulary(folder));
  const TokenizerConfig config = read_tokenizer_config(folder);
  if (const auto file = folder / "tokenizer.json"; exists(file)) {
    return Tokenizer(read_tokenizer_json(file, config));
  }
  if (const auto file = folder / "tiktoken.model"; exists(file)) {
    return Tokenizer(read_tiktoken_model(file, config));
  }
  throw invalid(fmt::format("{} has {}", folder.string(),
                            exists(folder / "tokenizer.model")
                                ? "only a SentencePiece tokenizer.model, which is not supported"
                                : "neither tokenizer.json nor tiktoken.model"),
                "add the model's tokenizer.json");
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  return encode(concatenated(text), add_special_tokens);
}

std::vector<TokenId> Tokenizer::encode(const MarkedText& marked, bool add_special_tokens,
                                       const EncodeLimits& limits,
                                       std::optional<TokenCache::Path> cache) const {
  const std::string_view text = marked.str();
  if (std::ssize(text) > kMaxTextBytes) {
    throw invalid(fmt::format("the text has {} bytes; the limit is {}", text.size(), kMaxTextBytes),
                  "send less text");
  }
  require_utf8(text, "the text");
  std::vector<TokenId> ids;
  if (add_special_tokens) ids = model_->prefix;
  encode_text(*model_, marked, limits, cache, ids);
  if (add_special_tokens) ids.insert(ids.end(), model_->suffix.begin(), model_->suffix.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const TokenId> ids, bool skip_special_tokens) const {
  Utf8Repair repair;
  std::string text;
  for (const TokenId id : ids) {
    if (!skip_special_tokens || !is_special(id)) text += repair.push(token_bytes(id));
  }
  return text + repair.finish();
}

std::string_view Tokenizer::token_bytes(TokenId id) const {
  if (id < 0 || id >= size()) return {};
  return model_->tokens[id].bytes;
}

bool Tokenizer::is_special(TokenId id) const {
  return id >= 0 && id < size() && model_->tokens[id].special;
}

std::vector<TokenId> Tokenizer::special_tokens_in(std::string_view text) const {
  std::vector<TokenId> ids = encode(text, false);
  std::erase_if(ids, [&](TokenId id) { return !is_special(id); });
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
}

std::optional<TokenId> Tokenizer::eos_token() const { return model_->eos; }

int64_t Tokenizer::size() const { return std::ssize(model_->tokens); }

}  // namespace shoal
