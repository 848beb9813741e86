#include "transfer/notes.h"

#include "base/arithmetic.h"
#include "cluster/wire.h"

namespace shoal::transfer {

std::string encode_note(const Note& note) { return wire::encode(note); }

Note decode_note(std::string_view bytes) { return wire::decode<Note>(bytes); }

uint64_t digest_of(const Request& request) {
  uint64_t digest = request.sampling.max_new_tokens > 0 ? 1 : 2;
  for (const TokenId token : request.prompt) digest = mix_bits(digest + token);
  for (const char byte : wire::encode(request.logprobs))
    digest = mix_bits(digest + static_cast<uint8_t>(byte));
  return digest;
}

}  // namespace shoal::transfer
