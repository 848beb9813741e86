#pragma once

#include "model/decoder/adapter.h"
#include "model/decoder/loader.h"
#include "model/plan/adapter_memory.h"

namespace shoal {

// Writes this rank's share of an adapter into a slot that no step is using, and waits for it.
void fill_slot(const AdapterMemory& memory, int64_t slot, Adapter& adapter, const HeldExperts& held,
               Device& device);

}  // namespace shoal
