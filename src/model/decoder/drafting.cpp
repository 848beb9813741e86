#include "model/decoder/drafting.h"

namespace shoal {

DraftSpace declare_draft_space(const StepLimits& limits, const Allocate& allocate) {
  DraftSpace space;
  if (!limits.mtp) return space;
  place(space.every_row, allocate, {limits.tokens});
  place(space.last_kept, allocate, {limits.drafting_rows()});
  return space;
}

DraftArrays declare_draft_arrays(const StepLimits& limits, const Allocate& allocate) {
  DraftArrays arrays;
  if (!limits.mtp) return arrays;
  const int64_t drafts = (limits.draft_tokens - 1) * limits.drafting_rows();
  place(arrays.shifted, allocate, {limits.tokens});
  place(arrays.rows, allocate, {limits.drafting_rows()});
  place(arrays.tokens, allocate, {drafts});
  place(arrays.sequences, allocate, {drafts});
  place(arrays.sampling, allocate, {drafts});
  place(arrays.drafts, allocate, {drafts});
  return arrays;
}

}  // namespace shoal
