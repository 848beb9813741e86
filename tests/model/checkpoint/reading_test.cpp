#include <gmock/gmock.h>
#include <unistd.h>

#include <numeric>

#include "base/files.h"
#include "model/checkpoint/read_ahead.h"
#include "model/checkpoint/safetensors.h"
#include "model/families/families.h"
#include "support/random_checkpoint.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Its embedding table and head are 40 MB each.
constexpr const char* kConfig = R"({
  "model_type": "deepseek_v3", "vocab_size": 80000, "hidden_size": 256, "intermediate_size": 256,
  "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 4096,
  "q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "first_k_dense_replace": 0, "n_routed_experts": 4, "num_experts_per_tok": 2,
  "moe_intermediate_size": 256, "n_group": 1, "topk_group": 1,
  "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
                          "weight_block_size": [128, 128]}})";

class Reading : public testing::Test {
 protected:
  Reading() { fs::create_directories(folder); }
  ~Reading() override { fs::remove_all(folder); }

  // Each four bytes hold their own index.
  fs::path write_counting_file(int64_t bytes) const {
    std::vector<uint32_t> words(bytes / 4);
    std::iota(words.begin(), words.end(), 0);
    std::ofstream(folder / "counting").write(reinterpret_cast<const char*>(words.data()), bytes);
    return folder / "counting";
  }

  Fingerprint fingerprint(const fs::path& checkpoint, Bootstrap* node = nullptr) const {
    return fingerprint_of(model, false,
                          *checkpoint_source(checkpoint, model.quantization, {.node = node}));
  }

  const fs::path folder = fs::path(testing::TempDir()) / fmt::format("reading-{}", getpid());
  const ModelConfig model = parse_model_config(kConfig);
};

int64_t wrong_words(const FileSlice& slice, const std::byte* data) {
  const auto* word = reinterpret_cast<const uint32_t*>(data);
  int64_t wrong = 0;
  for (int64_t row = 0; row < slice.rows; ++row) {
    for (int64_t at = 0; at < slice.row_bytes; at += 4)
      wrong += *word++ != (slice.offset + row * slice.stride + at) / 4 ? 1 : 0;
  }
  return wrong;
}

int64_t bytes_read_so_far() {
  std::string key;
  int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> key >> bytes;
  return bytes;
}

TEST_F(Reading, SlicesOfAnySizeComeInOrderWithTheirRowsJoined) {
  const WeightFile file(write_counting_file(80 * kMiB));
  std::vector<ReadAhead::Batch> batches{{{&file, 0, 80 * kKiB, kKiB, kKiB}},  // Past the window.
                                        {{&file, 4, 3, 5 * kMiB, 6 * kMiB}, {&file, 0, 0, 4, 4}}};
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const auto draw = [&](int64_t salt, int64_t limit) {
      return static_cast<int64_t>(mix_bits(seed * 4 + salt) % limit);
    };
    const int64_t stride = 4 * kKiB << draw(0, 3);
    batches.push_back({{&file, 4 * draw(1, kMiB), 1 << draw(2, 10), stride >> draw(3, 3), stride},
                       {&file, 4 * draw(2, kMiB), 1, 4, 4}});
  }
  ReadAhead reader(batches, {.threads = 5, .rank = 1, .ranks = 3});
  for (const ReadAhead::Batch& batch : batches) {
    const std::vector<const std::byte*> data = reader.next();
    for (size_t i = 0; i < batch.size(); ++i) ASSERT_EQ(wrong_words(batch[i], data[i]), 0);
  }
}

TEST_F(Reading, ItRunsNoFurtherAheadThanItsWindow) {
  const WeightFile file(write_counting_file(4 * kMiB));
  const int64_t before = bytes_read_so_far();
  ReadAhead reader(std::vector(200, ReadAhead::Batch{{&file, 0, 4, kMiB, kMiB}}), {});
  for (int64_t used = 1; used <= 100; ++used) {
    ASSERT_EQ(wrong_words({&file, 0, 4, kMiB, kMiB}, reader.next()[0]), 0);
    ASSERT_LE(bytes_read_so_far() - before, (used + 1) * 4 * kMiB + 64 * kMiB);
  }
}

TEST_F(Reading, AFileThatIsCutWhileItIsReadIsNamed) {
  write_random_checkpoint(folder, model, kGiB);
  const auto source = checkpoint_source(folder, model.quantization);
  const std::vector<TensorUse> uses = tensor_uses(model, make_layout(model, {}), false);
  source->begin_reading(uses);
  fs::resize_file(folder / "from-0.safetensors", kMiB);
  EXPECT_THAT([&] { source->matrix(uses[0].name, *uses[0].format); },
              ThrowsMessage<Error>(HasSubstr("from-0.safetensors is cut short: it has 1048576")));
}

TEST_F(Reading, AFailedReadGivesTheFileAndTheSystemsReason) {
  const WeightFile unreadable(folder);
  ReadAhead reader({{{&unreadable, 4096, 1, 4, 4}}}, {.threads = 2});
  EXPECT_THAT([&] { reader.next(); },
              ThrowsMessage<Error>(HasSubstr(folder.string() + " at byte 4096: Is a directory")));
}

TEST_F(Reading, NoRankOfANodeGetsFarAheadOfAnother) {
  write_random_checkpoint(folder, model, 16 * kMiB);
  std::array<std::atomic<int64_t>, 2> matrices{};
  on_each_rank(2, [&](Bootstrap& node) {
    Layout layout = make_layout(model, {.tp = 2, .ep = 2});
    layout.rank = node.rank();
    const std::vector<TensorUse> uses = tensor_uses(model, layout, false);
    const auto source = checkpoint_source(folder, model.quantization, {4, &node, 1});
    source->begin_reading(uses);
    for (const auto& [name, format, only_drafts] : uses) {
      if (!format) {
        source->vector(name);
        continue;
      }
      source->matrix(name, *format);
      EXPECT_LE(++matrices[node.rank()] - matrices[1 - node.rank()], 1);
    }
  });
}

TEST_F(Reading, TheFingerprintDependsOnNeitherTheFilesNorTheRanks) {
  write_random_checkpoint(folder / "one", model, kGiB);
  write_random_checkpoint(folder / "many", model, 100 * kKiB);
  const Fingerprint expected = fingerprint(folder / "one");
  const std::string index = read_file(folder / "one/model.safetensors.index.json");
  EXPECT_EQ(expected.tensors.size(), std::ranges::count(index, ',') + 1);
  on_each_rank(3, [&](Bootstrap& node) {
    EXPECT_EQ(fingerprint(folder / "many", &node).checksums, expected.checksums);
  });
}

TEST_F(Reading, TheFingerprintNamesAnyTensorOfWhichOneByteInAThousandDiffers) {
  write_random_checkpoint(folder, model, 16 * kMiB);
  const Fingerprint base = fingerprint(folder);
  Safetensors files(folder);
  for (const std::string& name : base.tensors) {
    const StoredTensor tensor = files.tensor(name);
    const auto flip = [&] {
      std::vector<std::byte> bytes(tensor.bytes);
      tensor.file->read(tensor.offset, bytes);
      for (int64_t at = tensor.bytes - 1; at >= 0; at -= 1000) bytes[at] ^= std::byte{1};
      std::fstream file(tensor.file->path());
      file.seekp(tensor.offset).write(reinterpret_cast<const char*>(bytes.data()), tensor.bytes);
    };
    flip();
    EXPECT_EQ(differing_tensors(fingerprint(folder), base.checksums, "rank 0"),
              name + " differs from that on rank 0");
    flip();
  }
}

TEST_F(Reading, TheFingerprintReadsLittle) {
  write_random_checkpoint(folder, model, kGiB);
  const int64_t before = bytes_read_so_far();
  const Fingerprint found = fingerprint(folder);
  EXPECT_LT(bytes_read_so_far() - before, std::ssize(found.tensors) * 8 * kKiB);
}

}  // namespace
}  // namespace shoal
