#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <barrier>
#include <fstream>
#include <future>
#include <map>

#include "base/arithmetic.h"
#include "compute/ops/fabric.h"
#include "model/decoder/loader.h"

namespace shoal {

// Writes all of a model's tensors, by name, into files of about `file_bytes`. Within a file wider
// types come first, as the safetensors library has them. Values are finite, and depend on nothing
// but the tensor's name.
inline void write_random_checkpoint(const std::filesystem::path& folder, const ModelConfig& model,
                                    int64_t file_bytes) {
  struct Tensor {
    DType type;
    std::vector<int64_t> shape;

    int64_t bytes() const { return size_of(type) * shape[0] * (shape.size() > 1 ? shape[1] : 1); }
  };
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, format, only_drafts] :
       tensor_uses(model, make_layout(model, {}), false)) {
    const bool fp8 = format && has_fp8_codes(*format);
    tensors[name.name] = {fp8 ? DType::kFp8 : DType::kBF16, {name.rows}};
    if (format) tensors[name.name].shape.push_back(name.columns);
    if (fp8) {
      tensors[name.name + "_scale_inv"] = {
          DType::kF32, {ceil_div(name.rows, kFp8Block), ceil_div(name.columns, kFp8Block)}};
    }
  }

  std::filesystem::create_directories(folder);
  std::vector<std::string> index;
  for (auto next = tensors.begin(); next != tensors.end();) {
    const std::string file = fmt::format("from-{}.safetensors", index.size());
    std::vector<std::pair<std::string, Tensor>> held;
    for (int64_t bytes = 0; next != tensors.end() && bytes < file_bytes; ++next)
      bytes += held.emplace_back(*next).second.bytes();
    std::ranges::stable_sort(held, {},
                             [](const auto& named) { return -size_of(named.second.type); });
    std::vector<std::string> entries;
    std::string data;
    for (const auto& [name, tensor] : held) {
      const int64_t bytes = tensor.bytes();
      std::vector<uint64_t> words(ceil_div(bytes, sizeof(uint64_t)));
      uint64_t counter = std::hash<std::string>{}(name);
      for (uint64_t& word : words) word = mix_bits(counter++) & 0xB7B7B7B7B7B7B7B7;
      entries.push_back(fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                                    name, name_of(tensor.type), tensor.shape, data.size(),
                                    data.size() + bytes));
      data.append(reinterpret_cast<const char*>(words.data()), bytes);
      index.push_back(fmt::format(R"("{}":"{}")", name, file));
    }
    const std::string header = fmt::format("{{{}}}", fmt::join(entries, ","));
    const uint64_t length = header.size();
    std::ofstream out(folder / file, std::ios::binary);
    out.write(reinterpret_cast<const char*>(&length), sizeof length) << header << data;
    if (!out.flush()) throw failure("cannot write " + (folder / file).string());
  }
  std::ofstream(folder / "model.safetensors.index.json")
      << fmt::format(R"({{"weight_map":{{{}}}}})", fmt::join(index, ","));
}

// Runs a node's ranks as threads.
inline void on_each_rank(int64_t ranks, const std::function<void(Bootstrap&)>& work) {
  struct Member final : Bootstrap {
    Member(int64_t own, std::vector<std::string>& all, std::barrier<>& meeting)
        : number(own), parts(all), all_here(meeting) {}

    int64_t rank() const override { return number; }
    int64_t ranks() const override { return std::ssize(parts); }
    std::vector<std::string> all_gather(std::string mine) override {
      parts[number] = std::move(mine);
      all_here.arrive_and_wait();
      std::vector<std::string> all = parts;
      all_here.arrive_and_wait();
      return all;
    }

    int64_t number;
    std::vector<std::string>& parts;
    std::barrier<>& all_here;
  };
  std::vector<std::string> parts(ranks);
  std::barrier<> all_here(ranks);
  std::vector<std::future<void>> threads(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::async(std::launch::async, [&, rank] {
      Member member(rank, parts, all_here);
      work(member);
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace shoal
