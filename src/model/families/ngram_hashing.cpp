#include "model/families/ngram_hashing.h"

#include <array>
#include <bit>

namespace shoal {
namespace {

constexpr int64_t kSeedsPerLayer = 10007;

// The multipliers were drawn by NumPy's default generator, so this is that: SeedSequence, PCG64 and
// Lemire's bounded draw.
class NumpyGenerator {
 public:
  explicit NumpyGenerator(uint32_t seed) {
    const std::array<uint64_t, 4> words = seed_words(seed);
    increment_ = (Wide{words[2]} << 64 | words[3]) << 1 | 1;
    step();
    state_ += Wide{words[0]} << 64 | words[1];
    step();
  }

  // For a bound above 2^32.
  uint64_t below(uint64_t bound) {
    for (;;) {
      const Wide product = Wide{next()} * bound;
      if (static_cast<uint64_t>(product) >= -bound % bound) return product >> 64;
    }
  }

 private:
  using Wide = __uint128_t;

  static std::array<uint64_t, 4> seed_words(uint32_t seed) {
    const auto fold = [](uint32_t value) { return value ^ value >> 16; };
    const auto hash = [&](uint32_t value, uint32_t& constant, uint32_t multiplier) {
      value ^= constant;
      constant *= multiplier;
      return fold(value * constant);
    };
    std::array<uint32_t, 4> pool{seed};
    uint32_t constant = 0x43B0D7E5;
    for (uint32_t& word : pool) word = hash(word, constant, 0x931E8875);
    for (size_t from = 0; from < pool.size(); ++from) {
      for (size_t to = 0; to < pool.size(); ++to) {
        if (to == from) continue;
        pool[to] =
            fold(0xCA01F9DD * pool[to] - 0x4973F715 * hash(pool[from], constant, 0x931E8875));
      }
    }
    std::array<uint64_t, 4> words{};
    constant = 0x8B51F9DD;
    for (size_t half = 0; half < 2 * words.size(); ++half)
      words[half / 2] |= uint64_t{hash(pool[half % 4], constant, 0x58F38DED)} << (half % 2 * 32);
    return words;
  }

  void step() {
    state_ = state_ * (Wide{0x2360ED051FC65DA4} << 64 | 0x4385DF649FCCF645) + increment_;
  }
  uint64_t next() {
    step();
    return std::rotr(static_cast<uint64_t>(state_ >> 64 ^ state_), static_cast<int>(state_ >> 122));
  }

  Wide state_ = 0;
  Wide increment_ = 0;
};

int64_t prime_after(int64_t number) {
  for (int64_t divisor = 2, candidate = number + 1;; ++divisor) {
    if (divisor * divisor > candidate) return candidate;
    if (candidate % divisor != 0) continue;
    ++candidate;
    divisor = 1;
  }
}

}  // namespace

void read_ngrams(const ModelKeys& keys, ModelConfig& model) {
  const std::vector<int64_t> layers = keys.integers("engram_layer_ids");
  if (layers.empty()) return;
  const std::vector<int64_t> rows = keys.integers("engram_num_embeddings");
  if (rows.size() != layers.size())
    throw keys.wrong("engram_num_embeddings", "it must have a size for each of engram_layer_ids");
  NgramSpec spec{.hashing = {.longest = keys.size("engram_max_ngram_size", {}, 2),
                             .heads = keys.size("engram_n_heads"),
                             .pad = static_cast<TokenId>(keys.size("engram_pad_token_id", 2, 0))},
                 .width = keys.size("engram_head_dim")};
  NgramHashing& hashing = spec.hashing;
  keys.check_limit("the longest n-gram", hashing.longest, kLongestNgram);
  keys.check_limit("the number of a token's hashes", hashing.hashes(), kMaxNgramHashes);
  keys.check_limit("the width of an n-gram's row", spec.width, 1 << 12);
  keys.check_limit("the padding token of n-grams", hashing.pad, model.vocab - 1);
  if (spec.width % kNgramScaleRun != 0)
    throw keys.wrong("engram_head_dim", fmt::format("must be a multiple of {}", kNgramScaleRun));
  model.token_classes = keys.size("engram_compressed_vocab_size");
  keys.check_limit("the number of classes of tokens", model.token_classes, 1 << 24);

  // Each hash of each table has the next prime for its size.
  int64_t prime = keys.size("engram_vocab_size", {}, 2) - 1;
  for (size_t table = 0; table < layers.size(); ++table) {
    const int64_t layer = layers[table];
    if (layer < 1 || layer > 1 << 10)
      throw keys.wrong("engram_layer_ids", "each must be from 1 to 1024");
    for (int64_t hash = 0; hash < hashing.hashes(); ++hash) {
      prime = prime_after(prime);
      hashing.starts[hash + 1] = hashing.starts[hash] + prime;
    }
    spec.rows = rows[table];
    keys.check_limit("the rows of an n-gram table", spec.rows, int64_t{1} << 40);
    if (spec.rows < hashing.starts[hashing.hashes()]) {
      throw keys.wrong("engram_num_embeddings", fmt::format("layer {}'s hashes need {} rows", layer,
                                                            hashing.starts[hashing.hashes()]));
    }
    NumpyGenerator generator(static_cast<uint32_t>(kSeedsPerLayer * layer));
    for (int64_t back = 0; back < hashing.longest; ++back) {
      const uint64_t half = generator.below(INT64_MAX / model.token_classes / 2);
      hashing.multipliers[back] = static_cast<int64_t>(2 * half + 1);
    }
    if (layer < model.layer_count()) model.layers[layer].ngrams = spec;
  }
}

}  // namespace shoal
