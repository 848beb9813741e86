#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/number_formats.h"
#include "model/checkpoint/aliases.h"
#include "model/checkpoint/weight_file.h"

namespace shoal {

struct StoredTensor {
  const WeightFile* file = nullptr;
  int64_t offset = 0;
  int64_t bytes = 0;
  DType type = DType::kF32;
  std::vector<int64_t> shape;
  int64_t integer_bytes = 0;   // Set for integers and E8M0, and then `type` means nothing.
  std::string_view type_name;  // As safetensors spells it.

  int64_t element_bytes() const { return integer_bytes > 0 ? integer_bytes : size_of(type); }
};

// Transformers may keep a layer's experts as two tensors: experts.gate_up_proj, which is
// [experts, 2 * width, hidden], and experts.down_proj.
struct ExpertStack {
  std::string name;
  int64_t expert = -1;  // Negative for a tensor that is not stacked.
  int64_t part = 0;     // Of an expert's rows.
  int64_t parts = 1;
};

// A folder's safetensors files. A file is opened when one of its tensors is
// first asked for, so a model cut to a few layers needs only the files that hold them.
class Safetensors {
 public:
  explicit Safetensors(std::filesystem::path folder, std::vector<NameAlias> aliases = {});
  struct OneFile {
    std::filesystem::path path;
  };
  explicit Safetensors(const OneFile& file);
  Safetensors(const Safetensors&) = delete;
  Safetensors& operator=(const Safetensors&) = delete;
  ~Safetensors();

  bool has(const std::string& name) const { return file_of_tensor_.contains(locate(name).name); }
  std::vector<std::string> names() const;  // Sorted.
  // Throws an Error that names the file, if the tensor is absent or the file damaged.
  StoredTensor tensor(const std::string& name);
  // Opens the files of those that it has, several at once. Throws as tensor() does.
  void open_files_of(const std::vector<std::string>& names, int64_t threads);

 private:
  class File;
  File& open(const std::string& file_name);
  void open_alone(const std::string& file_name);
  // The first spelling that the files have, or else `name`.
  std::string stored_name(const std::string& name) const;
  // The same, or else the expert's place in a tensor that stacks all the layer's.
  ExpertStack locate(const std::string& name) const;

  std::filesystem::path folder_;
  std::vector<NameAlias> aliases_;
  std::string listing_;  // Where the tensor names come from, for messages.
  std::unordered_map<std::string, std::string> file_of_tensor_;
  std::unordered_map<std::string, std::unique_ptr<File>> files_;
};

}  // namespace shoal
