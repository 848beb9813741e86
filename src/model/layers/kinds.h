#pragma once

// What the file of each kind of layer defines.

#include "model/layers/layer.h"
#include "model/parallel/split_check.h"

namespace shoal {

// Where the state that a layer's attention reads comes from.
struct Sources {
  bool has_full_pages = false;      // Of its own.
  std::optional<int64_t> lender;    // An earlier layer, whose pages it reads.
  std::optional<int64_t> selector;  // An earlier layer, whose choice of keys it reads.
};

Sources sources_of(const MlaSpec& spec, const ModelConfig& model, int64_t layer);
void check_split(const MlaSpec& spec, SplitCheck& check);
std::unique_ptr<AttentionSublayer> declare_sublayer(const MlaSpec& spec,
                                                    const WeightDeclarer& weights);
void add_needs(const MlaSpec& spec, CacheNeeds& needs);

Sources sources_of(const GqaSpec& spec, const ModelConfig& model, int64_t layer);
void add_needs(const GqaSpec& spec, CacheNeeds& needs);
void check_split(const GqaSpec& spec, SplitCheck& check);
std::unique_ptr<AttentionSublayer> declare_sublayer(const GqaSpec& spec,
                                                    const WeightDeclarer& weights);

Sources sources_of(const WindowSpec& spec, const ModelConfig& model, int64_t layer);
void check_split(const WindowSpec& spec, SplitCheck& check);
std::unique_ptr<AttentionSublayer> declare_sublayer(const WindowSpec& spec,
                                                    const WeightDeclarer& weights);
void add_needs(const WindowSpec& spec, CacheNeeds& needs);

Sources sources_of(const DeltaSpec& spec, const ModelConfig& model, int64_t layer);
void check_split(const DeltaSpec& spec, SplitCheck& check);
std::unique_ptr<AttentionSublayer> declare_sublayer(const DeltaSpec& spec,
                                                    const WeightDeclarer& weights);
void add_needs(const DeltaSpec& spec, CacheNeeds& needs);

void check_split(const DenseFfnSpec& spec, SplitCheck& check);
std::unique_ptr<FfnSublayer> declare_sublayer(const DenseFfnSpec& spec,
                                              const WeightDeclarer& weights);
// Of weights whose width is split over every rank of the replica, or over none.
std::unique_ptr<FfnSublayer> dense_ffn(std::unique_ptr<Ffns> weights, int64_t ways);

void check_split(const MoeSpec& spec, SplitCheck& check);
std::unique_ptr<FfnSublayer> declare_sublayer(const MoeSpec& spec, const WeightDeclarer& weights);
std::unique_ptr<FfnSublayer> own_experts(const MoeSpec& spec, const WeightDeclarer& weights);

std::unique_ptr<NgramSublayer> declare_sublayer(const NgramSpec& spec,
                                                const WeightDeclarer& weights);

}  // namespace shoal
