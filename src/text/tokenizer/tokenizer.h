#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "text/tokenizer/marked_text.h"
#include "text/tokenizer/token_cache.h"

namespace shoal {

struct TokenizerModel;

struct EncodeLimits {
  int64_t tokens = INT64_MAX;  // Encoding stops soon after it has more.
  // Is told the memory that encoding is about to take in all, and may throw to stop it.
  std::function<void(int64_t bytes)> will_use;
};

// Byte-level BPE. Copies share one immutable vocabulary, and every method is thread-safe.
class Tokenizer {
 public:
  // Reads tokenizer.json, or else Kimi's tiktoken.model. Refuses other kinds by name.
  // A GGUF file may stand for the folder.
  static Tokenizer load(const std::filesystem::path& folder);

  // Recognises added and special tokens in `text`. `add_special_tokens` adds what the model wants
  // around a plain prompt, such as BOS; a rendered chat has those already.
  // Throws an Error if `text` is not UTF-8.
  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const;
  // The same, but literal bytes are part of no control token. A cache changes no token.
  std::vector<TokenId> encode(const MarkedText& marked, bool add_special_tokens,
                              const EncodeLimits& limits = {},
                              std::optional<TokenCache::Path> cache = {}) const;

  // Always valid UTF-8: broken characters become U+FFFD.
  std::string decode(std::span<const TokenId> ids, bool skip_special_tokens) const;

  // May be part of a character. Empty for an id that has no token.
  std::string_view token_bytes(TokenId id) const;
  bool is_special(TokenId id) const;
  std::vector<TokenId> special_tokens_in(std::string_view text) const;  // Rising, each once.
  std::optional<TokenId> eos_token() const;
  int64_t size() const;  // One past the highest id.

 private:
  explicit Tokenizer(TokenizerModel model);

  std::shared_ptr<const TokenizerModel> model_;
};

}  // namespace shoal
