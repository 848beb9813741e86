#pragma once

namespace shoal {

// When a cached page is copied to the host tier.
enum class WritePolicy {
  kThrough,    // Once it is computed.
  kSelective,  // Once a second request has used it.
  kBack,       // Just before the device evicts it.
};

}  // namespace shoal
