#include "text/tokenizer/added_tokens.h"

#include <algorithm>

#include "text/tokenizer/unicode.h"

namespace shoal {

// DeepSeek does not call its turn markers special. So all but words and white space count.
void AddedTokenFinder::add(const AddedToken& token) {
  is_first_byte_[static_cast<uint8_t>(token.content[0])] = true;
  by_node_[trie_.insert(ByteTrie::kRoot, token.content)] = {
      token, token.special || punctuation_.search(token.content, 0).has_value()};
}

const AddedToken* AddedTokenFinder::longest_at(const MarkedText& whole,
                                               std::string_view text) const {
  const AddedToken* longest = nullptr;
  int32_t node = ByteTrie::kRoot;
  for (size_t length = 1; length <= text.size(); ++length) {
    node = trie_.child(node, text[length - 1]);
    if (node == ByteTrie::kRoot) break;
    const auto found = by_node_.find(node);
    if (found == by_node_.end()) continue;
    const auto& [token, is_control] = found->second;
    if (!is_control || !whole.has_literal(text.substr(0, length))) longest = &token;
  }
  return longest;
}

bool AddedTokenFinder::touches_word(std::string_view text, size_t begin, size_t end) const {
  std::string neighbours;
  if (begin > 0) append_character(neighbours, previous_character(text, begin));
  if (end < text.size()) append_character(neighbours, next_character(text, end));
  return word_character_.search(neighbours, 0).has_value();
}

std::vector<AddedTokenFinder::Segment> AddedTokenFinder::split(const MarkedText& whole,
                                                               std::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;
  const auto may_begin_token = [&](char byte) {
    return is_first_byte_[static_cast<uint8_t>(byte)];
  };
  for (size_t position = 0; !by_node_.empty();) {
    position = std::find_if(text.begin() + position, text.end(), may_begin_token) - text.begin();
    if (position == text.size()) break;
    const AddedToken* token = longest_at(whole, text.substr(position));
    const size_t begin = position;
    position += token != nullptr ? token->content.size() : 1;
    if (token == nullptr || (token->single_word && touches_word(text, begin, position))) continue;

    // A token made of white space may begin inside what the previous one swallowed.
    const std::string_view before = text.substr(done, std::max(begin, done) - done);
    segments.push_back({token->lstrip ? strip_right(before, is_white_space) : before, token->id});
    done =
        token->rstrip
            ? text.size() - strip_left(text.substr(std::max(position, done)), is_white_space).size()
            : position;
  }
  segments.push_back({text.substr(done), std::nullopt});
  return segments;
}

}  // namespace shoal
