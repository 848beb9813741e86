#pragma once

#include "model/checkpoint/peft_files.h"
#include "model/decoder/adapter_sites.h"
#include "model/parallel/options.h"

namespace shoal {

// The most that a slot holds for this site. 0 if it is no target.
int64_t rank_limit(const AdapterSite& site, const AdapterOptions& options);

// A PEFT adapter, matched to a model's modules.
class Adapter {
 public:
  // Reads all of it. Throws an Error, with the flag to change, unless a slot has room for it.
  Adapter(const std::filesystem::path& folder, const ModelConfig& model, AdapterOptions options);

  // A SHA-256 of what it adds to the model.
  const std::string& identity() const { return identity_; }

  int64_t rank_at(const AdapterSite& site) const;  // The largest of any of its experts.

  // One matrix's share of the factors, as LowRank has them and with the scale in `up`.
  struct Share {
    std::vector<float> down;
    std::vector<float> up;
  };
  // For each of these experts, or with none for the site's one matrix. A negative one gets nothing.
  std::vector<Share> read(const AdapterSite& site, std::span<const int32_t> experts);

 private:
  struct Factors {
    const PeftPair* pair = nullptr;
    int64_t rank = 0;
    float scale = 0;
    int64_t first_row = 0;  // In B.
  };
  using Module = std::pair<int64_t, std::string>;  // With its layer.
  using Sites = std::map<Module, AdapterSite>;
  static constexpr int64_t kWhole = -1;

  void match(const PeftPair& pair, const Sites& sites);
  void match_stacked(const PeftPair& pair, const Sites& sites);
  void add(const AdapterSite& site, const PeftPair& pair, const std::string& name,
           int64_t first_row);

  PeftFiles files_;
  AdapterOptions options_;
  int64_t experts_;
  // By expert, or kWhole for a pair that is stacked or is no expert's.
  std::map<Module, std::map<int64_t, Factors>> factors_;
  std::string identity_;
};

}  // namespace shoal
