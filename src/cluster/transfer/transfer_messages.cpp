#include "cluster/transfer/transfer_messages.h"

#include "base/arithmetic.h"
#include "cluster/control/wire.h"

namespace shoal::transfer {

std::string encode_message(const TransferMessage& message) { return wire::encode(message); }

TransferMessage decode_message(std::string_view bytes) {
  return wire::decode<TransferMessage>(bytes);
}

Finish passed_on(const Finish& why, std::string_view prefix) {
  Finish here;
  const bool aborted = why.reason == Finish::Reason::kAborted;
  here.reason = aborted ? Finish::Reason::kAborted : Finish::Reason::kFailed;
  here.text = fmt::format("{}{:.1000}", why.field.empty() ? prefix : "", why.text);
  here.field = fmt::format("{:.1000}", why.field);
  return here;
}

uint64_t digest_of(const Request& request) {
  uint64_t digest = request.sampling.max_new_tokens > 0 ? 1 : 2;
  for (const TokenId token : request.prompt) digest = mix_bits(digest + token);
  for (const char byte :
       wire::encode(request.logprobs) + wire::encode(request.experts_from) + request.cache_salt)
    digest = mix_bits(digest + static_cast<uint8_t>(byte));
  return digest;
}

}  // namespace shoal::transfer
