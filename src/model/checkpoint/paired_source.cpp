#include <algorithm>

#include "model/checkpoint/tensor_source.h"

namespace shoal {
namespace {

class PairedSource final : public TensorSource {
 public:
  PairedSource(std::unique_ptr<TensorSource> model, std::unique_ptr<TensorSource> draft)
      : model_(std::move(model)), draft_(std::move(draft)) {}

  void begin_reading(const std::vector<TensorUse>& uses) override {
    const auto [of_model, of_draft] = split(uses);
    draft_->begin_reading(of_draft);
    model_->begin_reading(of_model);
    left_in_model_ = std::ssize(of_model);
  }

  MatrixSource matrix(const TensorName& name, WeightFormat format) override {
    return next().matrix(name, format);
  }
  std::vector<float> vector(const TensorName& name) override { return next().vector(name); }
  HostTable table(const TensorName& name) override { return next().table(name); }
  void read_table_over(const TensorName& name, const HostTable& table) override {
    next().read_table_over(name, table);
  }

  void end_reading() override {
    model_->end_reading();
    draft_->end_reading();
  }

  Fingerprint fingerprint(const std::vector<TensorUse>& uses) override {
    const auto [of_model, of_draft] = split(uses);
    Fingerprint both = model_->fingerprint(of_model);
    const Fingerprint draft = draft_->fingerprint(of_draft);
    for (const std::string& name : draft.tensors)
      both.tensors.push_back("the draft model's " + name);
    std::ranges::copy(draft.checksums, std::back_inserter(both.checksums));
    return both;
  }

 private:
  static std::array<std::vector<TensorUse>, 2> split(const std::vector<TensorUse>& uses) {
    std::array<std::vector<TensorUse>, 2> parts;
    for (const TensorUse& use : uses)
      parts[use.only_drafts ? 1 : 0].push_back({use.name, use.format});
    return parts;
  }

  TensorSource& next() { return left_in_model_-- > 0 ? *model_ : *draft_; }

  std::unique_ptr<TensorSource> model_;
  std::unique_ptr<TensorSource> draft_;
  int64_t left_in_model_ = 0;
};

}  // namespace

std::unique_ptr<TensorSource> with_draft_model(std::unique_ptr<TensorSource> model,
                                               std::unique_ptr<TensorSource> draft) {
  return std::make_unique<PairedSource>(std::move(model), std::move(draft));
}

}  // namespace shoal
