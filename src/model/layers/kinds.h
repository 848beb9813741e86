#pragma once

// What the file of each kind of layer defines.

#include "model/layers/layer.h"
#include "model/parallel/split_check.h"

namespace shoal {

void check_split(const MlaSpec& spec, SplitCheck& check);
std::unique_ptr<AttentionSublayer> declare_sublayer(const MlaSpec& spec,
                                                    const WeightDeclarer& weights);

void check_split(const GqaSpec& spec, SplitCheck& check);
std::unique_ptr<AttentionSublayer> declare_sublayer(const GqaSpec& spec,
                                                    const WeightDeclarer& weights);

void check_split(const WindowSpec& spec, SplitCheck& check);
std::unique_ptr<AttentionSublayer> declare_sublayer(const WindowSpec& spec,
                                                    const WeightDeclarer& weights);
void add_needs(const WindowSpec& spec, CacheNeeds& needs);
// An entry for every token, held as long as its request, suits any page.
void add_needs(const auto& /*spec*/, CacheNeeds& /*needs*/) {}

void check_split(const DenseFfnSpec& spec, SplitCheck& check);
std::unique_ptr<FfnSublayer> declare_sublayer(const DenseFfnSpec& spec,
                                              const WeightDeclarer& weights);

void check_split(const MoeSpec& spec, SplitCheck& check);
std::unique_ptr<FfnSublayer> declare_sublayer(const MoeSpec& spec, const WeightDeclarer& weights);

}  // namespace shoal
