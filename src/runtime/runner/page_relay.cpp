#include "runtime/runner/page_relay.h"

#include <algorithm>

namespace shoal {

PageRelay::PageRelay(const MemoryPlan& plan, Device& device, std::byte* memory)
    : plan_(plan), device_(device), memory_(memory) {}

int64_t PageRelay::rounds(std::span<const StepSize> sizes) const {
  const int64_t pages = plan_.host_tier.relay_pages;
  return pages == 0 ? 0 : ceil_div(std::ranges::max(sizes, {}, &StepSize::loads).loads, pages);
}

bool PageRelay::is_needed(std::span<const StepSize> sizes) const {
  return plan_.layout.attention_tp > 1 &&
         (rounds(sizes) > 0 || std::ranges::any_of(sizes, &StepSize::confirms));
}

void PageRelay::run(Fabric& fabric, std::span<const StepSize> sizes,
                    std::span<const Load> loads) const {
  for (int64_t left = rounds(sizes); left > 0; --left) {
    const int64_t count = std::min(std::ssize(loads), plan_.host_tier.relay_pages);
    pass_on(fabric, loads.first(count));
    loads = loads.subspan(count);
  }
  meet(fabric);
}

// Each sharer's pages lie together in the memory, at the same place on all of them.
void PageRelay::pass_on(Fabric& fabric, std::span<const Load> loads) const {
  const Layout& layout = plan_.layout;
  const int64_t sharers = std::ranges::max(plan_.host_tier.sharers);
  const int64_t own = layout.attention_rank() % sharers;
  const int64_t first = layout.rank - own;
  std::vector<StridedCopy> outgoing;
  std::vector<StridedCopy> arriving;
  std::vector<Parcel> received(layout.ranks);
  int64_t end = 0;
  for (int64_t keeper = 0; keeper < sharers; ++keeper) {
    const int64_t start = end;
    for (const Load& load : loads) {
      if (load.keeper != keeper) continue;
      if (keeper == own) {
        load.arrays->pack(load.page, memory_ + end, outgoing);
      } else {
        load.arrays->unpack(load.page, memory_ + end, arriving);
      }
      end += load.arrays->page_bytes();
    }
    received[first + keeper] = {start, end - start};
  }
  std::vector<Parcel> sent(layout.ranks);
  std::fill_n(sent.begin() + first, sharers, received[layout.rank]);
  sent[layout.rank] = received[layout.rank] = {};
  device_.copy_aside(outgoing)();
  fabric.all_to_all(memory_, sent, memory_, received);
  device_.copy_aside(arriving)();
}

// No rank finishes the step before all of its group have their pages, even if the fabric is
// aborted.
void PageRelay::meet(Fabric& fabric) const {
  const Layout& layout = plan_.layout;
  const int64_t own = layout.attention_rank();
  std::vector<Parcel> sent(layout.ranks);
  std::vector<Parcel> received(layout.ranks);
  for (int64_t other = 0; other < layout.attention_tp; ++other) {
    if (other == own) continue;
    sent[layout.rank - own + other] = {own, 1};
    received[layout.rank - own + other] = {other, 1};
  }
  fabric.all_to_all(memory_, sent, memory_, received);
}

}  // namespace shoal
