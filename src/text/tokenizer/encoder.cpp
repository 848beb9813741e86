#include "text/tokenizer/encoder.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "text/tokenizer/unicode.h"

namespace shoal {
namespace {

// The least that the cache takes at once. A shorter text never reaches it.
constexpr size_t kBlockBytes = 2 * kKiB;

// Kimi's class cuts every 400,000 characters, and within each such block after 25,000 characters
// that are all white space or all something else.
std::vector<std::string_view> cut_long_runs(std::string_view text) {
  constexpr int64_t kBlockCharacters = 400'000;
  constexpr int64_t kRunCharacters = 25'000;
  std::vector<std::string_view> pieces;
  size_t piece_begin = 0;
  int64_t run = 0;
  bool run_is_space = false;
  for (size_t offset = 0, index = 0; offset < text.size(); ++index) {
    const size_t begin = offset;
    const bool is_space = is_python_space(next_character(text, offset));
    run = is_space == run_is_space ? run + 1 : 1;
    run_is_space = is_space;
    if (run > kRunCharacters || index % kBlockCharacters == 0) {
      pieces.push_back(text.substr(piece_begin, begin - piece_begin));
      piece_begin = begin;
      run = 1;
    }
  }
  pieces.push_back(text.substr(piece_begin));
  return pieces;
}

// Normalises run by run, with each cut moved on to where it changes nothing.
MarkedText marked_nfc(const MarkedText& marked) {
  const std::string_view text = marked.str();
  MarkedText result;
  size_t done = 0;
  const auto normalise_to = [&](size_t end) {
    if (end <= done) return std::string();
    end = text.size() - strip_left(text.substr(end), leans_back).size();
    const size_t begin = std::exchange(done, end);
    return to_nfc(text.substr(begin, end - begin));
  };
  for (const MarkedText::Run& run : marked.runs()) {
    result.append(normalise_to(run.begin));
    result.append(MarkedText(normalise_to(run.end), run.mark));
  }
  result.append(normalise_to(text.size()));
  return result;
}

// Encodes one text, a word at a time. Its methods return false once there are enough tokens.
//
// Added tokens, marks and normalising are always worked out anew. What they leave is a row of
// stretches, each some plain text and the token after it. A block spells some stretches out, and
// its tokens follow from those bytes alone, so the cache cannot change them.
class Encoder {
 public:
  Encoder(const TokenizerModel& model, const MarkedText& whole, const EncodeLimits& limits,
          std::optional<TokenCache::Path> cache, std::vector<TokenId>& ids)
      : model_(model), whole_(whole), limits_(limits), cache_(cache), ids_(ids) {
    if (limits.will_use) will_use_ = [this](int64_t bytes) { use(bytes); };
    use(0);
  }

  bool add_whole() {
    const std::string_view text = whole_.str();
    size_t done = 0;
    const auto add_up_to = [&](size_t end) {
      const size_t begin = std::exchange(done, end);
      return add_segment(text.substr(begin, end - begin));
    };
    for (const MarkedText::Run& run : whole_.runs()) {
      if (run.mark.apart && !(add_up_to(run.begin) && add_up_to(run.end))) return false;
    }
    return add_up_to(text.size()) && encode_block();
  }

 private:
  static constexpr TokenId kNoToken = -1;

  // In a block, it comes before its stretch's text.
  struct StretchHead {
    uint32_t bytes = 0;
    TokenId token = kNoToken;
  };

  bool add_segment(std::string_view text) {
    return std::ranges::all_of(model_.cut_long_runs ? cut_long_runs(text) : std::vector{text},
                               [this](std::string_view piece) { return add_piece(piece); });
  }

  bool add_piece(std::string_view piece) {
    for (const auto& [raw, raw_token] : model_.raw_tokens.split(whole_, piece)) {
      const MarkedText normalized = model_.nfc ? marked_nfc(whole_.slice(raw)) : MarkedText();
      for (const auto& [text, token] :
           model_.nfc ? model_.normalized_tokens.split(normalized, normalized.str())
                      : model_.normalized_tokens.split(whole_, raw)) {
        if (!add_stretch(text, token.value_or(raw_token.value_or(kNoToken)))) return false;
      }
    }
    return true;
  }

  bool add_stretch(std::string_view text, TokenId token) {
    if (!cache_) return encode_stretch(text, token);
    for (size_t end = 0; (end = model_.word_ends.find(text, kBlockBytes)) != std::string::npos;) {
      if (!add_to_block(text.substr(0, end), kNoToken)) return false;
      text.remove_prefix(end);
    }
    return add_to_block(text, token);
  }

  bool add_to_block(std::string_view text, TokenId token) {
    const StretchHead head{static_cast<uint32_t>(text.size()), token};
    block_.append(reinterpret_cast<const char*>(&head), sizeof head).append(text);
    if (block_.size() < kBlockBytes) return true;
    if (const size_t first = ids_.size(); !cache_->find(block_, ids_)) {
      if (!encode_block()) return false;
      cache_->store(block_, std::span(ids_).subspan(first));
    }
    block_.clear();
    use(0);
    return std::ssize(ids_) <= limits_.tokens;
  }

  bool encode_block() {
    for (std::string_view rest = block_; !rest.empty();) {
      StretchHead head;
      std::memcpy(&head, rest.data(), sizeof head);
      if (!encode_stretch(rest.substr(sizeof head, head.bytes), head.token)) return false;
      rest.remove_prefix(sizeof head + head.bytes);
    }
    return true;
  }

  bool encode_stretch(std::string_view text, TokenId token) {
    if (!text.empty() && !split(text, 0)) return false;
    if (token != kNoToken) ids_.push_back(token);
    return true;
  }

  bool split(std::string_view text, size_t stage) {
    if (stage < model_.splits.size()) {
      const auto go_on = [this, stage](std::string_view part) { return split(part, stage + 1); };
      return model_.splits[stage].apply(text, go_on, will_use_);
    }
    std::string spaced;
    if (model_.add_prefix_space && !text.starts_with(' ')) text = spaced.append(" ").append(text);
    if (!model_.last_split) return add_word(text);
    return model_.last_split->apply(
        text, [this](std::string_view word) { return add_word(word); }, will_use_);
  }

  bool add_word(std::string_view word) {
    use(std::ssize(word) * Bpe::Workspace::kBytesPerByte);
    model_.bpe.encode(word, workspace_, ids_);
    return std::ssize(ids_) <= limits_.tokens;
  }

  // Besides `scratch_bytes`, it holds a few copies of the text, and a list that grows by doubling.
  void use(int64_t scratch_bytes) {
    most_scratch_bytes_ = std::max(most_scratch_bytes_, scratch_bytes);
    const int64_t bytes = (model_.nfc ? 10 : 4) * std::ssize(whole_) + most_scratch_bytes_ +
                          3 * std::ssize(ids_) * int64_t{sizeof(TokenId)};
    if (bytes <= announced_bytes_ || !limits_.will_use) return;
    announced_bytes_ = bytes + bytes / 8;
    limits_.will_use(announced_bytes_);
  }

  const TokenizerModel& model_;
  const MarkedText& whole_;
  const EncodeLimits& limits_;
  std::optional<TokenCache::Path> cache_;
  std::vector<TokenId>& ids_;
  std::string block_;  // The stretches that are not yet encoded.
  WillUse will_use_;
  Bpe::Workspace workspace_;
  int64_t most_scratch_bytes_ = 0;
  int64_t announced_bytes_ = 64 * kKiB;  // Less is not worth telling.
};

}  // namespace

void encode_text(const TokenizerModel& model, const MarkedText& text, const EncodeLimits& limits,
                 std::optional<TokenCache::Path> cache, std::vector<TokenId>& ids) {
  Encoder(model, text, limits, cache, ids).add_whole();
}

}  // namespace shoal
