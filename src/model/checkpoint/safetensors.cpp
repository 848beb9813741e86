#include "model/checkpoint/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "base/files.h"
#include "base/json_file.h"
#include "base/paths.h"
#include "model/checkpoint/in_parallel.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndexName = "model.safetensors.index.json";
constexpr const char* kSingleName = "model.safetensors";
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

// The element types that no DType stands for, with their bytes.
constexpr std::pair<std::string_view, int64_t> kIntegerTypes[] = {
    {"I8", 1}, {"U8", 1}, {"F8_E8M0", 1}, {"I32", 4}, {"I64", 8}};

bool is_entry(const nlohmann::json& entry) {
  const auto lists_sizes = [&](const char* key) {
    return entry.contains(key) && entry[key].is_array() &&
           std::ranges::all_of(entry[key], [](const nlohmann::json& size) {
             return size.is_number_unsigned() && size.get<uint64_t>() <= uint64_t{1} << 60;
           });
  };
  return entry.contains("dtype") && entry["dtype"].is_string() && lists_sizes("shape") &&
         lists_sizes("data_offsets") && entry["data_offsets"].size() == 2;
}

// For a name such as "mlp.experts.3.up_proj.weight_scale_inv".
std::optional<ExpertStack> stack_of(const std::string& name) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t at = name.find(kExperts);
  if (at == std::string::npos) return std::nullopt;
  const std::string module = name.substr(0, at + kExperts.size());
  int64_t expert = 0;
  const std::string_view rest =
      std::from_chars(name.data() + module.size(), name.data() + name.size(), expert).ptr;
  const std::pair<std::string_view, ExpertStack> places[] = {
      {".gate_proj.weight", {"gate_up_proj", expert, 0, 2}},
      {".up_proj.weight", {"gate_up_proj", expert, 1, 2}},
      {".down_proj.weight", {"down_proj", expert}}};
  for (auto [start, stack] : places) {
    if (!rest.starts_with(start)) continue;
    stack.name = fmt::format("{}{}{}", module, stack.name, rest.substr(start.size()));
    return stack;
  }
  return std::nullopt;
}

StoredTensor part_of(StoredTensor whole, const ExpertStack& place) {
  const std::vector<int64_t> shape = whole.shape;
  if (shape.size() != 3 || place.expert >= shape[0] || shape[1] % place.parts != 0) {
    throw invalid(fmt::format("{}: {} has shape {}, which does not hold expert {}",
                              whole.file->path(), place.name, shape, place.expert),
                  "use the config.json that was published with these weights");
  }
  whole.shape = {shape[1] / place.parts, shape[2]};
  whole.bytes /= shape[0] * place.parts;
  whole.offset += (place.expert * place.parts + place.part) * whole.bytes;
  return whole;
}

}  // namespace

class Safetensors::File {
 public:
  struct Entry {
    std::string type;
    std::vector<int64_t> shape;
    std::array<uint64_t, 2> range{};  // Bytes, from the end of the header.
  };

  explicit File(const fs::path& path) : path_(path.string()), file_(path) {
    const std::string start = read_text(0, sizeof(uint64_t));
    if (start == "version ") {
      throw invalid(fmt::format("{} is a Git LFS pointer, not weights", path_),
                    "run `git lfs pull` in its folder");
    }
    uint64_t header_bytes = 0;
    std::memcpy(&header_bytes, start.data(), sizeof header_bytes);
    if (header_bytes > kMaxHeaderBytes) throw damaged("it has no safetensors header");
    data_start_ = sizeof header_bytes + header_bytes;
    read_header(read_text(sizeof header_bytes, header_bytes));
    require_tiled();
  }

  const std::unordered_map<std::string, Entry>& entries() const { return entries_; }

  StoredTensor tensor(const std::string& name) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) {
      throw invalid(fmt::format("{} lacks {}, which {} places there", path_, name, kIndexName),
                    "the files are from different checkpoints: download them again");
    }
    const Entry& entry = found->second;
    constexpr std::array kTypes{DType::kF32, DType::kF16, DType::kBF16, DType::kFp8};
    const auto* type = std::ranges::find(kTypes, entry.type, name_of);
    StoredTensor tensor{.file = &file_,
                        .offset = static_cast<int64_t>(data_start_ + entry.range[0]),
                        .bytes = static_cast<int64_t>(entry.range[1] - entry.range[0]),
                        .shape = entry.shape};
    const auto* integer =
        std::ranges::find(kIntegerTypes, entry.type, &std::pair<std::string_view, int64_t>::first);
    if (type != kTypes.end()) {
      tensor.type = *type;
      tensor.type_name = name_of(*type);
    } else if (integer != std::end(kIntegerTypes)) {
      std::tie(tensor.type_name, tensor.integer_bytes) = *integer;
    } else {
      throw invalid(fmt::format("{}: {} has the unsupported type {}", path_, name, entry.type),
                    "serve the model's BF16 or block-FP8 release");
    }
    int64_t bytes = tensor.element_bytes();
    bool overflows = false;
    for (const int64_t size : entry.shape) overflows |= __builtin_mul_overflow(bytes, size, &bytes);
    if (overflows || bytes != tensor.bytes) {
      throw damaged(fmt::format("the shape of {} does not match its size", name));
    }
    return tensor;
  }

 private:
  void read_header(std::string_view text) {
    const nlohmann::json header = parse_json_object(text, "the header of " + path_, kDownloadAgain);
    for (const auto& [name, value] : header.items()) {
      if (name == "__metadata__") continue;
      if (!is_entry(value)) throw damaged(fmt::format("the entry for {:?} is malformed", name));
      Entry& entry = entries_[name];
      value["dtype"].get_to(entry.type);
      value["shape"].get_to(entry.shape);
      value["data_offsets"].get_to(entry.range);
      if (entry.range[0] > entry.range[1]) {
        throw damaged(fmt::format("the offsets of {} are impossible", name));
      }
    }
  }

  // The format has tensors cover the data exactly. A file that two downloads wrote to does not.
  void require_tiled() const {
    std::vector<std::pair<std::array<uint64_t, 2>, std::string_view>> ranges;
    ranges.reserve(entries_.size());
    for (const auto& [name, entry] : entries_) ranges.emplace_back(entry.range, name);
    std::ranges::sort(ranges);
    uint64_t end = 0;
    for (const auto& [range, name] : ranges) {
      if (range[0] != end)
        throw damaged(fmt::format("{} does not start where the tensor before it ends", name));
      end = range[1];
    }
    file_.require_bytes(data_start_ + end);
    if (const uint64_t extra = file_.bytes() - data_start_ - end; extra > 0)
      throw damaged(fmt::format("{} bytes follow its last tensor", extra));
  }

  std::string read_text(int64_t offset, uint64_t bytes) const {
    file_.require_bytes(offset + bytes);
    std::string text(bytes, 0);
    file_.read(offset, std::as_writable_bytes(std::span(text)));
    return text;
  }

  Error damaged(const std::string& how) const {
    return invalid(fmt::format("{} is damaged: {}", path_, how), kDownloadAgain);
  }

  std::string path_;
  WeightFile file_;
  uint64_t data_start_ = 0;
  std::unordered_map<std::string, Entry> entries_;
};

Safetensors::Safetensors(fs::path folder, std::vector<NameAlias> aliases)
    : folder_(std::move(folder)), aliases_(std::move(aliases)) {
  if (const fs::path index = folder_ / kIndexName; fs::exists(index)) {
    listing_ = index.string();
    const nlohmann::json object = parse_json_object(read_file(index), listing_, kDownloadAgain);
    try {
      object.at("weight_map").get_to(file_of_tensor_);
    } catch (const nlohmann::json::exception&) {
      throw invalid(listing_ + " has no \"weight_map\" from tensors to files", kDownloadAgain);
    }
  } else if (fs::is_symlink(folder_ / kSingleName) || fs::exists(folder_ / kSingleName)) {
    open_alone(kSingleName);
  } else {
    throw invalid(
        fmt::format("{} has neither {} nor {}", folder_.string(), kSingleName, kIndexName),
        "download the safetensors weights, or use --load-format dummy for random ones");
  }
}

Safetensors::Safetensors(const OneFile& file) : folder_(file.path.parent_path()) {
  open_alone(file.path.filename());
}

Safetensors::~Safetensors() = default;

void Safetensors::open_alone(const std::string& file_name) {
  listing_ = (folder_ / file_name).string();
  for (const auto& entry : open(file_name).entries())
    file_of_tensor_.emplace(entry.first, file_name);
}

std::vector<std::string> Safetensors::names() const {
  std::vector<std::string> names;
  names.reserve(file_of_tensor_.size());
  for (const auto& entry : file_of_tensor_) names.push_back(entry.first);
  std::ranges::sort(names);
  return names;
}

Safetensors::File& Safetensors::open(const std::string& file_name) {
  if (!stays_inside(file_name)) {
    throw invalid(fmt::format("{} names {:?}, outside the model", listing_, file_name),
                  kDownloadAgain);
  }
  // Threads may be here together once their files have entries.
  const auto found = files_.find(file_name);
  std::unique_ptr<File>& file = found != files_.end() ? found->second : files_[file_name];
  if (!file) file = std::make_unique<File>(folder_ / file_name);
  return *file;
}

std::string Safetensors::stored_name(const std::string& name) const {
  if (file_of_tensor_.contains(name)) return name;
  for (const std::string& spelling : spellings_of(name, aliases_)) {
    if (file_of_tensor_.contains(spelling)) return spelling;
  }
  return name;
}

ExpertStack Safetensors::locate(const std::string& name) const {
  std::string stored = stored_name(name);
  if (file_of_tensor_.contains(stored)) return {std::move(stored)};
  std::optional<ExpertStack> stack = stack_of(name);
  if (stack) stack->name = stored_name(stack->name);
  return stack && file_of_tensor_.contains(stack->name) ? *std::move(stack) : ExpertStack{name};
}

void Safetensors::open_files_of(const std::vector<std::string>& names, int64_t threads) {
  std::set<std::string> wanted;
  for (const std::string& name : names) {
    const auto found = file_of_tensor_.find(locate(name).name);
    if (found != file_of_tensor_.end() && !files_[found->second]) wanted.insert(found->second);
  }
  const std::vector list(wanted.begin(), wanted.end());
  in_parallel(std::ssize(list), threads, [&](int64_t index) { open(list[index]); });
}

StoredTensor Safetensors::tensor(const std::string& name) {
  const ExpertStack place = locate(name);
  const auto found = file_of_tensor_.find(place.name);
  if (found == file_of_tensor_.end()) {
    throw invalid(fmt::format("{} has no tensor {}, which config.json calls for", listing_, name),
                  "use the config.json that was published with these weights");
  }
  const StoredTensor whole = open(found->second).tensor(found->first);
  return place.expert < 0 ? whole : part_of(whole, place);
}

}  // namespace shoal
