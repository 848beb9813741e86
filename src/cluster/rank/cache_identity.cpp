#include "cluster/rank/cache_identity.h"

#include <filesystem>
#include <map>

#include "cluster/control/wire.h"
#include "cluster/rank/model_files.h"

namespace shoal {
namespace {

// A fingerprint only samples large tensors. So a checkpoint from the hub must have the same commit
// too, and a local one's files the same times.
std::map<std::string, int64_t> origin_of(const std::string& path, HubCommits& commits) {
  namespace fs = std::filesystem;
  std::map<std::string, int64_t> times;
  std::error_code error;
  if (const auto commit = commits.of(path)) return {{path + "@" + *commit, 0}};
  const auto add = [&](const fs::path& file) {
    if (file.extension() == ".safetensors" || file.extension() == ".gguf")
      times[file.filename()] = fs::last_write_time(file, error).time_since_epoch().count();
  };
  if (fs::is_regular_file(path, error)) add(path);
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) add(entry.path());
  return times;
}

// What decides the last bits of a result.
void put_arithmetic(wire::Writer& out, const MemoryPlan& plan, const std::string& back_end,
                    const Device& device) {
  const Layout& layout = plan.layout;
  out.put(std::vector{layout.attention_tp, layout.attention_cp, layout.dense_tp, layout.expert_tp});
  out.put(layout.exchange == ExpertExchange::kGather ? layout.expert_groups : 1);
  // A GPU rounds a tapped FFN's inner values, also in the rows that have no adapter.
  if (back_end == "cuda") out.put(plan.adapters.targets);
  const std::string description = device.description();
  if (plan.split.offloads()) {
    out.put(description);
    out.put(std::vector{plan.split.resident, plan.split.slots});
    out.put(layout.placements);
  } else if (back_end == "cpu") {
    out.put(description.substr(0, description.rfind(',')));  // All but the number of threads.
  }
}

}  // namespace

std::string cache_identity(const ModelOptions& options, const MemoryPlan& plan,
                           const Fingerprint& weights, const std::string& back_end,
                           const Device& device) {
  wire::Writer out;
  out.put(
      std::vector<std::string>{SHOAL_VERSION, back_end, options.load_format, options.quantization});
  out.put(weights);
  out.put(origin_of(options.path, *options.commits));
  if (options.draft_method) out.put(origin_of(options.draft_path, *options.commits));
  out.put(plan.model);
  out.put(std::vector{plan.limits.page_size, plan.limits.context_length});
  out.put(plan.limits.mtp);
  out.put(plan.workload.deterministic);
  if (plan.workload.deterministic) put_arithmetic(out, plan, back_end, device);
  return std::move(out.bytes);
}

}  // namespace shoal
