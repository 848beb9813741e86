#include "cluster/rank/tier_flags.h"

#include "flags/flag_table.h"

namespace shoal {

void declare_tier_flags(FlagTable& flags, TierOptions& tiers) {
  constexpr double kMostRatio = 1000;
  constexpr double kMostGigabytes = 1e6;
  auto& policy = flags.keep<std::string>();
  auto& storage = flags.keep<std::string>();
  const FlagSection section = flags.section("Cache tiers", Sharing::kRanksAndNodes);
  flags.sets("enable-hierarchical-cache|enable-hicache", tiers.host,
             "keep copies of the prefix cache in host memory, and load them in place of computing");
  flags.real("hicache-ratio=X", tiers.host_ratio, 0, kMostRatio,
             "the host tier's size over that of the device's caches");
  flags.real("hicache-size=GB", tiers.host_gb, 0, kMostGigabytes,
             "the host tier's size for each rank, in place of the ratio unless it is 0");
  flags
      .choice("hicache-write-policy=NAME", policy,
              {"write_through", "write_through_selective", "write_back"},
              "copy a page to the host once it is computed or, if selective, once it is reused")
      .by_default("write_through");
  flags.text("hicache-storage-backend=NAME", storage,
             "file keeps copies on disk too; any other name has no effect");
  flags.real("hicache-storage-size=GB", tiers.disk_gb, 0, kMostGigabytes,
             "the most that the disk tier's folder may hold");
  flags
      .text("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", tiers.disk_folder,
            "the folder in which the disk tier makes its own")
      .shared(Sharing::kNone);
  flags.then([&, section] {
    tiers.disk = storage == "file";
    if (tiers.disk_folder.empty()) tiers.disk_folder = TierOptions().disk_folder;
    tiers.stores_at_once = policy != "write_through_selective";
    if (tiers.host) {
      if (policy == "write_back")
        flags.note("--hicache-write-policy write_back is served as write_through");
      if (!storage.empty() && !tiers.disk) {
        flags.note(fmt::format(
            "--hicache-storage-backend {} has no effect: the only one that is built is file",
            storage));
      }
      return;
    }
    for (const Flag& flag : flags.entries()) {
      if (flag.section == section.title && flag.is_given() && flag.field != &tiers.host) {
        flags.note(
            fmt::format("{} has no effect without --enable-hierarchical-cache", flag.source));
      }
    }
  });
}

}  // namespace shoal
