#pragma once

// What the readers of Kimi-K3's replies share.

#include "text/output/formats.h"
#include "text/output/scanner.h"

namespace shoal {

// The last of a reply's text, less the start of one of `tags` that its end has cut. That takes the
// tag's whole first token.
std::string_view before_cut_tag(std::string_view text, Scanner::Markers tags);

// Takes the tags around the content, and the one that ends the reply, out of what follows the
// reasoning. From `calls_begin` on, only the last counts, since an argument may hold any.
class ContentUnwrapper {
 public:
  ContentUnwrapper(const ReplyTags& tags, std::string_view calls_begin)
      : tags_(tags), calls_begin_(calls_begin) {}

  // Each returns the text that is now sure.
  std::string push(std::string_view text);
  std::string finish();

 private:
  std::string advance();

  const ReplyTags& tags_;
  std::string_view calls_begin_;
  bool in_calls_ = false;
  Scanner scanner_;
};

}  // namespace shoal
