#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/ids.h"
#include "text/tokenizer/byte_trie.h"
#include "text/tokenizer/marked_text.h"
#include "text/tokenizer/regex.h"

namespace shoal {

// A token that is recognised whole, before the text is cut into words.
struct AddedToken {
  TokenId id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   // Matched after normalisation, and so after the others.
  bool single_word = false;  // Not matched next to a word character.
  bool lstrip = false;       // Swallows the white space before it.
  bool rstrip = false;       // Swallows the white space after it.
};

class AddedTokenFinder {
 public:
  // Ordinary text, then the token that ends it. Only the last segment has no token.
  struct Segment {
    std::string_view text;
    std::optional<TokenId> token;
  };

  void add(const AddedToken& token);

  // Cuts `text`, a view of `whole`. Takes the leftmost match, and the longest among those, but no
  // control token with a literal byte in it.
  std::vector<Segment> split(const MarkedText& whole, std::string_view text) const;

 private:
  struct Entry {
    AddedToken token;
    bool is_control = false;
  };

  const AddedToken* longest_at(const MarkedText& whole, std::string_view text) const;
  bool touches_word(std::string_view text, size_t begin, size_t end) const;

  std::array<bool, 256> is_first_byte_{};
  ByteTrie trie_;
  std::unordered_map<int32_t, Entry> by_node_;
  // Rust's \w, which `tokenizers` uses here.
  Regex word_character_{R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])",
                        Regex::Syntax::kTokenizers};
  Regex punctuation_{R"([^\p{Alphabetic}\p{M}\p{N}\p{Pc}\p{Join_Control}\s])",
                     Regex::Syntax::kTokenizers};
};

}  // namespace shoal
