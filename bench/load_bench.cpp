// Loads weights from a cold page cache, in turn with plain parallel reads of the same files.
//
//   load_bench FOLDER [TRIALS]
//
// It writes 5 GB under FOLDER, which should be on the storage in question, and removes them.

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <ctime>

#include "bench/timing.h"
#include "compute/cpu/cpu_device.h"
#include "model/checkpoint/finite_check.h"
#include "model/checkpoint/in_parallel.h"
#include "model/families/families.h"
#include "tests/support/random_checkpoint.h"

namespace shoal::bench {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kReads = ReadOptions().parallel_reads;

// One of DeepSeek-R1's MoE layers, with 48 of its experts and a small vocabulary.
constexpr const char* kWide = R"({
  "model_type": "deepseek_v3", "vocab_size": 4096, "hidden_size": 7168, "intermediate_size": 18432,
  "num_hidden_layers": 1, "num_attention_heads": 128, "max_position_embeddings": 4096,
  "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "first_k_dense_replace": 0, "n_routed_experts": 48, "n_shared_experts": 1,
  "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 1, "topk_group": 1,
  "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
                          "weight_block_size": [128, 128]}})";
// As overrides: over 100,000 tensors.
constexpr const char* kManyTensors = R"({
  "hidden_size": 384, "num_hidden_layers": 66, "num_attention_heads": 1, "q_lora_rank": 128,
  "n_routed_experts": 256, "moe_intermediate_size": 128})";

int64_t bytes_from_storage() {
  std::ifstream counters("/proc/self/io");
  int64_t value = 0;
  for (std::string key; counters >> key >> value && key != "read_bytes:";) continue;
  return value;
}

class Checkpoint {
 public:
  Checkpoint(fs::path where, const char* overrides)
      : folder(std::move(where)), model(parse_model_config(kWide, overrides)) {
    if (fs::exists(folder)) throw invalid(folder.string() + " is in the way");
    write_random_checkpoint(folder, model, 256 * kMiB);
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      files_.push_back(
          {open(entry.path().c_str(), O_RDONLY), static_cast<int64_t>(entry.file_size())});
      SHOAL_CHECK(fsync(files_.back().descriptor) == 0);
      bytes += files_.back().bytes;
    }
  }
  Checkpoint(const Checkpoint&) = delete;
  ~Checkpoint() {
    for (const File& file : files_) close(file.descriptor);
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  // Gives the seconds, and sets `fetched` to the share of the files' bytes that storage gave.
  double time_cold(const std::function<void()>& work) {
    for (const File& file : files_) posix_fadvise(file.descriptor, 0, 0, POSIX_FADV_DONTNEED);
    const int64_t before = bytes_from_storage();
    const double seconds = seconds_of(work);
    fetched = static_cast<double>(bytes_from_storage() - before) / static_cast<double>(bytes);
    return seconds;
  }

  // Each thread streams 32 MiB at a time through one buffer, with the kernel's read-ahead.
  void read_plainly() const {
    constexpr int64_t kRun = 32 * kMiB;
    std::vector<std::pair<int, int64_t>> runs;
    for (const File& file : files_) {
      for (int64_t offset = 0; offset < file.bytes; offset += kRun)
        runs.emplace_back(file.descriptor, offset);
    }
    in_parallel(std::ssize(runs), kReads, [&](int64_t index) {
      thread_local std::vector<char> buffer(2 * kMiB);
      const auto [descriptor, first] = runs[index];
      for (int64_t offset = first; offset < first + kRun; offset += std::ssize(buffer))
        SHOAL_CHECK(pread(descriptor, buffer.data(), buffer.size(), offset) >= 0);
    });
  }

  const fs::path folder;
  const ModelConfig model;
  int64_t bytes = 0;
  double fetched = 0;

 private:
  struct File {
    int descriptor;
    int64_t bytes;
  };
  std::vector<File> files_;
};

// The host's part of loading a GPU: each row is scanned, and copied to a staging buffer.
void stage(const Checkpoint& checkpoint, const LayoutOptions& options, int64_t node_ranks) {
  on_each_rank(node_ranks, [&](Bootstrap& node) {
    Layout layout = make_layout(checkpoint.model, options);
    layout.rank = node.rank();
    const std::vector<TensorUse> uses = tensor_uses(checkpoint.model, layout, false);
    const auto source =
        checkpoint_source(checkpoint.folder, checkpoint.model.quantization, {.node = &node});
    std::vector<std::byte> staging(16 * kMiB);
    source->begin_reading(uses);
    for (const auto& [name, format, only_drafts] : uses) {
      if (!format) {
        source->vector(name);
        continue;
      }
      const MatrixSource matrix = source->matrix(name, *format);
      require_finite_values(name.name, matrix);
      const int64_t bytes = matrix.columns * bits_of(matrix.format) / 8;
      for (int64_t row = 0; row < matrix.rows; ++row) {
        std::memcpy(&staging[row % (std::ssize(staging) / bytes) * bytes],
                    matrix.data + row * matrix.row_stride * bits_of(matrix.format) / 8, bytes);
      }
    }
  });
}

void pack_for_cpu(const Checkpoint& checkpoint) {
  const std::unique_ptr<Device> device = make_cpu_device({.threads = 2});
  const ModelConfig& model = checkpoint.model;
  load_weights(model, make_layout(model, {}), false,
               *checkpoint_source(checkpoint.folder, model.quantization), *device, [](int64_t) {});
}

// An update's check and its load, in turn with a first load, from the page cache.
void compare_update(const Checkpoint& checkpoint, int trials) {
  const ModelConfig& model = checkpoint.model;
  const auto open = [&] { return checkpoint_source(checkpoint.folder, model.quantization); };
  const LoadProgress unseen = [](int64_t) {};
  checkpoint.read_plainly();
  std::vector<double> first(trials);
  std::vector<double> again(trials);
  std::vector<double> ratios(trials);
  for (int i = 0; i < trials; ++i) {
    const std::unique_ptr<Device> device = make_cpu_device({.threads = 2});
    LoadedWeights loaded;
    first[i] = seconds_of([&] {
      loaded = load_weights(model, make_layout(model, {}), false, *open(), *device, unseen);
    });
    again[i] = seconds_of([&] {
      fingerprint_of(model, false, *open());
      reload_weights(model, {}, *open(), *device, unseen, loaded);
    });
    ratios[i] = first[i] / again[i];
  }
  fmt::print(
      "a first load takes {:.2f} s, and an update {:.2f} s: {:.2f} times as fast ({:.2f} to "
      "{:.2f})\n",
      median(first), median(again), median(ratios), std::ranges::min(ratios),
      std::ranges::max(ratios));
  std::fflush(stdout);
}

void compare(Checkpoint& checkpoint, const char* label, int trials,
             const std::function<void()>& work) {
  std::vector<double> plain(trials);
  std::vector<double> own(trials);
  std::vector<double> cpu(trials);
  std::vector<double> shares(trials);
  double fetched = 0;
  for (int i = 0; i < trials; ++i) {
    plain[i] = checkpoint.time_cold([&] { checkpoint.read_plainly(); });
    const std::clock_t before = std::clock();
    own[i] = checkpoint.time_cold(work);
    cpu[i] = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
    fetched = std::max(fetched, checkpoint.fetched);
    shares[i] = 100 * plain[i] / own[i];
  }
  fmt::print("{:<36} {:>7.2f} {:>7.2f} {:>7.2f} {:>6.0f}% {:>4.0f} to {:>3.0f}% {:>8.3f}\n", label,
             median(plain), median(own), median(cpu), median(shares), std::ranges::min(shares),
             std::ranges::max(shares), fetched);
  std::fflush(stdout);
}

void run(const fs::path& folder, int trials) {
  fmt::print("{:<36} {:>7} {:>7} {:>7} {:>7} {:>12} {:>8}\n", "", "plain s", "Shoal s", "CPU s",
             "rate", "range", "fetched");
  {
    Checkpoint wide(folder / "load-bench-wide", "{}");
    fmt::print("{:.2f} GB\n", static_cast<double>(wide.bytes) / 1e9);
    const LayoutOptions experts{.tp = 8, .ep = 8};
    compare(wide, "one rank", trials, [&] { stage(wide, {}, 1); });
    compare(wide, "--tp 2", trials, [&] { stage(wide, {.tp = 2}, 2); });
    compare(wide, "--tp 8", trials, [&] { stage(wide, {.tp = 8}, 8); });
    compare(wide, "--tp 8 --ep 8", trials, [&] { stage(wide, experts, 8); });
    compare(wide, "the same, one node of two", trials, [&] { stage(wide, experts, 4); });
    compare(wide, "one rank, packed for a CPU", trials, [&] { pack_for_cpu(wide); });
    compare_update(wide, trials);
  }
  Checkpoint many(folder / "load-bench-many", kManyTensors);
  const auto fingerprint = [&] {
    return fingerprint_of(many.model, false,
                          *checkpoint_source(many.folder, many.model.quantization));
  };
  fmt::print("{:.2f} GB in {} tensors\n", static_cast<double>(many.bytes) / 1e9,
             fingerprint().tensors.size());
  compare(many, "the fingerprint", trials, fingerprint);
}

}  // namespace
}  // namespace shoal::bench

int main(int count, char** words) try {
  const int trials = count > 2 ? std::stoi(words[2]) : 5;
  if (count < 2 || trials < 1) throw shoal::invalid("usage: load_bench FOLDER [TRIALS]");
  shoal::bench::run(words[1], trials);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
