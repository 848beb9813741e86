#pragma once

#include "server/dialects/common/data_stream_writer.h"
#include "server/dialects/common/meta_info.h"

namespace shoal::api {

class NativeWriter final : public DataStreamWriter {
 public:
  NativeWriter(const Service& service, const Field& body, bool as_list);

  void whole(std::span<const Choice> choices, LazyJson& out) override;
  void advance(Choice& choice, const Sent& sent, LazyJson& out) override;

 private:
  Json result(const Choice& choice, const Sent& skipped, size_t skipped_ids, LazyJson& out) const;

  const ServiceOptions& options_;
  MetaInfo meta_info_;
  bool as_list_;
  bool with_prompt_ids_;
};

}  // namespace shoal::api
