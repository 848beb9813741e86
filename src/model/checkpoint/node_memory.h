#pragma once

// Host memory for a tensor that is too large to keep once for each rank.

#include <memory>

#include "model/checkpoint/read_ahead.h"
#include "model/checkpoint/safetensors.h"

namespace shoal {

class Bootstrap;

// Gives the whole tensor, in pages that the node's ranks share. Each of them reads a part, and all
// must make this call. `node` is null for a lone rank.
std::shared_ptr<std::byte> read_for_node(const StoredTensor& tensor, const Readers& readers,
                                         Bootstrap* node);

// Reads this rank's part of the tensor to its place in `whole`.
void read_part(const StoredTensor& tensor, const Readers& readers, std::byte* whole);

// They take memory only if they are written.
std::shared_ptr<std::byte> zero_pages(int64_t bytes);

}  // namespace shoal
