#pragma once

// Where each form of attention finds a position's key and value, in panels of 64 BF16 values.
// The first kKeyPanels are the key; the value is the kValuePanels from kFirstValuePanel.
// In an FP8 cache, a KV head has kVectors vectors of kVectorWidth codes, and any panel after those
// is plain.

#include "compute/cuda/attention/attention.h"
#include "simt.h"

namespace shoal::cuda {

inline constexpr int64_t kPanelValues = 64;

struct KeyPlace {
  const std::byte* entry;  // In the cache.
  int64_t position;
  int64_t kv_head;

  SHOAL_DEVICE const BF16* values() const { return reinterpret_cast<const BF16*>(entry); }
};

template <int Width>
struct GqaForm {
  static constexpr int kKeyPanels = Width / kPanelValues;
  static constexpr int kValuePanels = kKeyPanels;
  static constexpr int kFirstValuePanel = kKeyPanels;
  static constexpr int kPanels = 2 * kKeyPanels;
  static constexpr int kVectors = 2;
  static constexpr int kVectorWidth = Width;

  static SHOAL_DEVICE const BF16* panel(const Attention& op, const KeyPlace& key, int panel) {
    const int64_t head = key.kv_head + (panel < kKeyPanels ? 0 : op.kv_heads);
    return key.values() + head * Width + panel % kKeyPanels * kPanelValues;
  }
};

// The value is the first part of the key, or all of it, so it is loaded once.
template <int KeyWidth, int ValueWidth, int Rope = kMlaRope>
struct SharedEntryForm {
  static constexpr int kKeyPanels = KeyWidth / kPanelValues;
  static constexpr int kValuePanels = ValueWidth / kPanelValues;
  static constexpr int kFirstValuePanel = 0;
  static constexpr int kPanels = kKeyPanels;
  static constexpr int kVectors = 1;
  static constexpr int kVectorWidth = KeyWidth - Rope;

  static SHOAL_DEVICE const BF16* panel(const Attention& /*op*/, const KeyPlace& key, int panel) {
    return key.values() + panel * kPanelValues;
  }
};

using AbsorbedMlaForm = SharedEntryForm<kMlaLatent + kMlaRope, kMlaLatent>;
using UnrotatedMlaForm = SharedEntryForm<kMlaLatent, kMlaLatent, 0>;
using WindowForm = SharedEntryForm<kWindowWidth, kWindowWidth>;

// The rotary part of the key, which all heads share, comes straight from the cache.
struct ExpandedMlaForm {
  static constexpr int kRopePanel = kMlaNope / kPanelValues;
  static constexpr int kKeyPanels = kRopePanel + 1;
  static constexpr int kValuePanels = kMlaValue / kPanelValues;
  static constexpr int kFirstValuePanel = kKeyPanels;
  static constexpr int kPanels = kKeyPanels + kValuePanels;

  static SHOAL_DEVICE const BF16* panel(const Attention& op, const KeyPlace& key, int panel) {
    if (panel == kRopePanel) return key.values() + kMlaLatent;
    const int64_t row = key.position * op.kv_heads + key.kv_head;
    return op.expanded + row * (kMlaNope + kMlaValue) +
           (panel < kRopePanel ? panel : panel - 1) * kPanelValues;
  }
};

}  // namespace shoal::cuda
