#include "cluster/rank/tier_flags.h"

#include "flags/flag_table.h"

namespace shoal {

void declare_tier_flags(FlagTable& flags, TierOptions& tiers) {
  constexpr double kMostRatio = 1000;
  constexpr double kMostGigabytes = 1e6;
  auto& storage = flags.keep<std::string>();
  const FlagSection section = flags.section("Cache tiers", Sharing::kRanksAndNodes);
  flags.sets("enable-hierarchical-cache|enable-hicache", tiers.host,
             "keep copies of the prefix cache in host memory, and load them in place of computing");
  flags.real("hicache-ratio=X", tiers.host_ratio, 0, kMostRatio,
             "the host tier's size over that of the device's caches");
  flags.real("hicache-size=GB", tiers.host_gb, 0, kMostGigabytes,
             "the host tier's size for each rank, in place of the ratio unless it is 0");
  flags.mapped(
      "hicache-write-policy=NAME", tiers.policy,
      {{"write_through", WritePolicy::kThrough},
       {"write_through_selective", WritePolicy::kSelective},
       {"write_back", WritePolicy::kBack}},
      "copy a page to the host once it is computed, once it is reused, or before it is evicted");
  flags.text("hicache-storage-backend=NAME", storage,
             "file keeps copies on disk too; any other name has no effect");
  flags.real("hicache-storage-size=GB", tiers.disk_gb, 0, kMostGigabytes,
             "the most that the disk tier's folder may hold");
  flags.sets("disaggregation-decode-enable-radix-cache", tiers.on_decode,
             "give a decode server a prefix cache, so that only a prompt's new pages move to it");
  flags.sets("disaggregation-decode-radix-cache-prompt-only", tiers.prompt_only,
             "keep only received pages in that cache, as deterministic mode always does");
  flags
      .text("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", tiers.disk_folder,
            "the folder in which the disk tier makes its own")
      .shared(Sharing::kNone);
  flags.then([&, section] {
    tiers.disk = storage == "file";
    if (tiers.disk_folder.empty()) tiers.disk_folder = TierOptions().disk_folder;
    if (tiers.prompt_only && !tiers.on_decode) {
      flags.note(
          "--disaggregation-decode-radix-cache-prompt-only has no effect without "
          "--disaggregation-decode-enable-radix-cache");
    }
    if (tiers.host) {
      if (!storage.empty() && !tiers.disk) {
        flags.note(fmt::format(
            "--hicache-storage-backend {} has no effect: the only one that is built is file",
            storage));
      }
      return;
    }
    for (const Flag& flag : flags.entries()) {
      if (flag.section == section.title && flag.is_given() && flag.field != &tiers.on_decode &&
          flag.field != &tiers.prompt_only && flag.field != &tiers.host) {
        flags.note(
            fmt::format("{} has no effect without --enable-hierarchical-cache", flag.source));
      }
    }
  });
}

}  // namespace shoal
