#include "compute/conformance/batch.h"

#include <algorithm>
#include <cmath>

namespace shoal::conformance {
namespace {

constexpr PageId kWildPage{0x7FFF7FFF};

std::vector<int32_t> shuffled_pages(int64_t pages, uint64_t seed) {
  std::vector<int32_t> ids = Random(seed).permutation(pages);
  std::erase(ids, static_cast<int32_t>(kReservedPage));
  return ids;
}

std::vector<Chunk> chunks_of(const std::vector<Turn>& turns) {
  std::vector<Chunk> chunks(turns.size());
  std::ranges::transform(turns, chunks.begin(), &Turn::chunk);
  return chunks;
}

}  // namespace

Batch::Batch(const std::vector<Chunk>& chunks, int64_t tokens_per_page, int64_t capacity)
    : page_size(tokens_per_page), state_slots(std::ssize(chunks) + 2) {
  for (const Chunk& chunk : chunks) pages += ceil_div(chunk.length, page_size) + 1;
  pages = std::max(pages + 1, capacity);
  std::vector<int32_t> free_pages = shuffled_pages(pages, pages);

  for (const auto& [count, length] : chunks) {
    page_list.push_back(kWildPage);
    sequences.push_back({static_cast<int32_t>(rows()), count, length, std::ssize(page_list)});
    if (length > 0)
      sequences.back().state.slot = static_cast<PageId>(state_slots - std::ssize(sequences));
    for (int64_t page = 0; page < ceil_div(length, page_size); ++page) {
      page_list.push_back(PageId{free_pages.back()});
      free_pages.pop_back();
    }
    for (int32_t position = length - count; position < length; ++position) {
      tokens.push_back(length == 0
                           ? StepToken{}
                           : StepToken{{}, position, slot(std::ssize(sequences) - 1, position)});
    }
  }
  page_list.resize(pages, kWildPage);
}

int64_t Batch::slot(int64_t sequence, int64_t position) const {
  return slot_of(&page_list[sequences[sequence].first_page], page_size, position);
}

int64_t Batch::first_key(const Sequence& sequence) const {
  if (window_tokens == 0) return 0;
  return std::max<int64_t>(sequence.length - sequence.tokens + 1 - window_tokens, 0);
}

Batch Batch::pooled(int64_t ratio) const {
  Batch entries = *this;
  entries.page_size /= ratio;
  for (Sequence& sequence : entries.sequences) sequence.length /= static_cast<int32_t>(ratio);
  for (StepToken& token : entries.tokens) {
    token.position = static_cast<int32_t>((token.position + 1) / ratio - 1);
  }
  return entries;
}

Workload Batch::workload() const {
  Workload workload = workload_of(rows());
  workload.max_length = std::ranges::max(sequences, {}, &Sequence::length).length;
  return workload;
}

Sequences Batch::place(Rig& rig) const {
  return {rig.list(sequences), rig.list(page_list),
          std::ranges::max(sequences, {}, &Sequence::tokens).tokens};
}

std::vector<float> Batch::random_rows(Random& random, int64_t width) const {
  std::vector<float> values = random.normals(rows() * width);
  for (int64_t row = 0; row < rows(); ++row) {
    if (tokens[row].is_padding()) std::fill_n(&values[row * width], width, kNan);
  }
  return values;
}

std::vector<float> Batch::random_cache(Random& random, int64_t width) const {
  std::vector<float> values(pages * page_size * width, kNan);
  for (int64_t sequence = 0; sequence < std::ssize(sequences); ++sequence) {
    for (int64_t position = first_key(sequences[sequence]); position < sequences[sequence].length;
         ++position) {
      std::generate_n(&values[slot(sequence, position) * width], width,
                      [&] { return random.normal(); });
    }
  }
  return values;
}

RopeTable Batch::random_rope(Rig& rig, Random& random, int64_t width) const {
  const int64_t positions = pages * page_size;
  if (width == 0) return {nullptr, {positions, 0}};
  std::vector<float> table(positions * width);
  for (int64_t i = 0; i < positions * width / 2; ++i) {
    const float angle = 2 * random.normal();
    float* cosine = &table[i / (width / 2) * width + i % (width / 2)];
    cosine[0] = std::cos(angle);
    cosine[width / 2] = std::sin(angle);
  }
  return rig.floats<2>({positions, width}, table, Strides::kDense);
}

KvLayer Batch::place_cache(Rig& rig, const Fp8Entry& entry, bool fp8,
                           std::span<const float> values) const {
  if (!fp8) return rig.cache({pages, page_size, entry.values()}, values);
  if (values.empty()) return rig.typed<3>(DType::kFp8, {pages, page_size, entry.bytes()});
  std::vector<std::byte> bytes(pages * page_size * entry.bytes());
  for (int64_t slot = 0; slot < pages * page_size; ++slot) {
    entry.write(&values[slot * entry.values()], &bytes[slot * entry.bytes()]);
  }
  return {rig.list(bytes).data, DType::kFp8, {pages, page_size, entry.bytes()}};
}

View<int32_t, 2> Batch::random_selection(Rig& rig, Random& random, int64_t top_k) const {
  std::vector<int32_t> selected(rows() * top_k, 0x7FFF7FFF);
  for (int64_t row = 0; row < rows(); ++row) {
    if (tokens[row].is_padding()) continue;
    std::vector<int32_t> positions = random.permutation(tokens[row].position + 1);
    positions.resize(std::min(std::ssize(positions), top_k));
    std::ranges::sort(positions);
    std::ranges::copy(positions, &selected[row * top_k]);
  }
  return {rig.list(selected).data, {rows(), top_k}};
}

WindowBatch::WindowBatch(const std::vector<Chunk>& chunks, int64_t tokens_per_page,
                         int64_t window_size, int64_t capacity)
    : Batch(chunks, tokens_per_page, capacity), window(*this) {
  window.window_tokens = window_size;
  std::vector<int64_t> held;  // Places in the page list.
  for (const Sequence& sequence : sequences) {
    for (int64_t page = window.first_key(sequence) / page_size;
         page < ceil_div(sequence.length, page_size); ++page) {
      held.push_back(sequence.first_page + page);
    }
  }
  window.pages = std::max(std::ssize(held) + 2, capacity);
  const std::vector<int32_t> free_pages = shuffled_pages(window.pages, pages + 1);
  std::ranges::fill(window.page_list, kWildPage);
  for (size_t i = 0; i < held.size(); ++i) window.page_list[held[i]] = PageId{free_pages[i]};

  for (int64_t s = 0; s < std::ssize(sequences); ++s) {
    for (StepToken& token :
         std::span(tokens).subspan(sequences[s].first_token, sequences[s].tokens)) {
      if (!token.is_padding()) token.window_slot = window.slot(s, token.position);
    }
  }
}

Sequences WindowBatch::place_with_window(Rig& rig) const {
  Sequences placed = place(rig);
  placed.window_pages = rig.list(window.page_list);
  return placed;
}

Sequences WindowBatch::place_part(Rig& rig, int64_t first, int64_t count) const {
  Sequence part = sequences[0];
  part.length += static_cast<int32_t>(first + count - part.tokens);
  part.tokens = static_cast<int32_t>(count);
  return {rig.list<Sequence>({part}), rig.list(page_list), count, rig.list(window.page_list)};
}

StateBatch::StateBatch(const std::vector<Turn>& turns, int64_t tokens_per_page, int64_t capacity)
    : Batch(chunks_of(turns), tokens_per_page, capacity), checkpoint_list(pages, kWildPage) {
  int64_t ended = 0;
  for (size_t s = 0; s < turns.size(); ++s) {
    const auto& [chunk, from, drafts, resumes] = turns[s];
    if (chunk.length == 0) continue;
    StateSpan& span = sequences[s].state;
    span.from = from;
    span.to = std::max(from, static_cast<int32_t>(settled_position(chunk.length - 1 - drafts)));
    if (resumes) span.checkpoint = static_cast<PageId>(checkpoints++);
    for (int64_t page = (chunk.length - chunk.tokens) / page_size; page < chunk.length / page_size;
         ++page) {
      checkpoint_list[sequences[s].first_page + page] =
          ended++ % 3 == 1 ? kReservedPage : static_cast<PageId>(checkpoints++);
    }
  }
  checkpoints = std::max(checkpoints, capacity);
}

Sequences StateBatch::place_with_state(Rig& rig) const {
  Sequences placed = place(rig);
  placed.checkpoints = rig.list(checkpoint_list);
  placed.page_size = page_size;
  return placed;
}

}  // namespace shoal::conformance
