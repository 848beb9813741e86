#include "runtime/runner/page_arrays.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "model/plan/buffers.h"
#include "model/plan/size_host_tier.h"

namespace shoal {

PageArrays::PageArrays(const MemoryPlan& plan, const KvPools& kv, PageKind kind)
    : pages_(pages_of_kind(plan, kind)) {
  if (kind == PageKind::kFull) {
    arrays_.push_back({reinterpret_cast<std::byte*>(kv.tokens.data), 1,
                       plan.limits.page_size * int64_t{sizeof(TokenId)}});
  }
  for (const CachePool& pool : kv.pools) {
    const CacheArray& array = pool.array;
    const Activations<3>& memory = pool.memory;
    if (array.kind != kind) continue;
    arrays_.push_back({memory.data, std::ssize(pool.layers),
                       memory.shape[1] * memory.shape[2] * size_of(array.type)});
    contents_ += fmt::format("{:?} {} {} {} {}", array.name, static_cast<int>(array.type),
                             memory.shape[1], memory.shape[2], pool.layers);
    for (const auto [id, offset, bytes] : array.parts)
      contents_ += fmt::format(" {}:{}+{}", id, offset, bytes);
  }
  for (const Array& array : arrays_) page_bytes_ += array.layers * array.bytes;
  SHOAL_CHECK(page_bytes_ <= host_page_bytes(plan, kind), "a page has {} bytes and {} were planned",
              page_bytes_, host_page_bytes(plan, kind));
}

std::byte* PageArrays::place_of(PageId page, const Array& array) const {
  const auto number = static_cast<int64_t>(page);
  SHOAL_CHECK(number >= 1 && number <= pages_, "there is no page {}", number);
  return array.first + number * array.bytes;
}

void PageArrays::pack(PageId page, std::byte* packed, std::vector<StridedCopy>& copies) const {
  for (const Array& array : arrays_) {
    copies.push_back({packed, array.bytes, place_of(page, array), (1 + pages_) * array.bytes,
                      array.bytes, array.layers});
    packed += array.layers * array.bytes;
  }
}

void PageArrays::unpack(PageId page, const std::byte* packed,
                        std::vector<StridedCopy>& copies) const {
  for (const Array& array : arrays_) {
    copies.push_back({place_of(page, array), (1 + pages_) * array.bytes, packed, array.bytes,
                      array.bytes, array.layers});
    packed += array.layers * array.bytes;
  }
}

}  // namespace shoal
