#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/split.h"
#include "text/tokenizer/word_ends.h"

namespace shoal {

struct TokenizerConfig;

// What each file format describes, in the order in which encoding uses it.
struct TokenizerModel {
  struct Token {
    std::string bytes;
    bool special = false;
  };

  bool cut_long_runs = false;  // Kimi's guard against long inputs, which changes its tokens.
  AddedTokenFinder raw_tokens;
  bool nfc = false;
  AddedTokenFinder normalized_tokens;
  std::vector<Split> splits;
  bool add_prefix_space = false;  // To each word that `splits` leaves.
  std::optional<Split> last_split;
  WordEnds word_ends;  // Follows from the three above.
  Bpe bpe;
  std::vector<TokenId> prefix;  // With `suffix`, what add_special_tokens adds.
  std::vector<TokenId> suffix;

  std::vector<Token> tokens;  // By id.
  std::optional<TokenId> eos;

  // The entry of `id`, made if need be. Throws an Error for an id that no vocabulary has.
  Token& token(int64_t id);
  void add(AddedToken added, std::string bytes);
};

TokenizerModel read_tokenizer_json(const std::filesystem::path& file,
                                   const TokenizerConfig& config);
// The same, from the parsed file. It may also throw the JSON library's exceptions.
void read_tokenizer_contents(const nlohmann::json& file, const TokenizerConfig& config,
                             TokenizerModel& model);
TokenizerModel read_gguf_vocabulary(const std::filesystem::path& file);
TokenizerModel read_tiktoken_model(const std::filesystem::path& file,
                                   const TokenizerConfig& config);
// Gives a vocabulary of ranks its merges, and the ways in which Kimi's tokenizer cuts text.
void follow_kimi_rules(TokenizerModel& model);

}  // namespace shoal
