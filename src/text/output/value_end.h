#pragma once

#include <optional>

#include "text/output/formats.h"
#include "text/output/scanner.h"
#include "text/output/tool_signature.h"

namespace shoal {

// Finds where the value of a tagged argument ends. A value has no escapes, so it may hold the
// format's markers, and a model may forget its end tag. What follows a marker tells which it is.
class ValueEnd {
 public:
  struct Part {
    std::string_view text;  // Lasts until the scanner's next push.
    bool is_last = false;
  };

  // Both must outlive it.
  ValueEnd(const ToolFormat& format, std::span<const ToolSignature> tools);

  // Takes as much as surely belongs to the value, and then its end tag. `tool` may be null.
  Part read(Scanner& text, const ToolSignature* tool) const;

 private:
  std::optional<bool> ends_value(std::string_view marker, std::string_view after, bool is_all,
                                 const ToolSignature* tool) const;

  const ToolFormat& format_;
  const ArgumentTags& tags_;
  std::span<const ToolSignature> tools_;
  // Each with the padding before it.
  std::string padded_end_;
  std::string padded_call_end_;
  std::string padded_begin_;  // Empty if there is no padding.
};

}  // namespace shoal
