#pragma once

// What a decode server and a prefill server tell each other. For each request, in order:
//
//   decode   Expect   it has the request
//   decode   Want     it has pages for the prompt, so prefill may begin
//   prefill  Pages    after each chunk, the last with any window pages; decode reads those it lacks
//   decode   Done     they have read all
//   prefill  Commit   it held the pages throughout, so what was read is right, or it says not
//
// Either may send Drop at any point, and free its own pages with no answer.

#include <variant>

#include "cluster/control/messages.h"
#include "cluster/transfer/pools.h"
#include "runtime/step/kv_transfer.h"

namespace shoal::transfer {

// Each side's first message. Its form never changes, so that any two versions can name each other.
struct Greeting {
  cluster::SharedSettings settings;
};

// The decode server's second message, and again after each update: the checksums of its
// Fingerprint. The prefill server compares them as the two halves of a request meet.
struct Weights {
  std::vector<uint32_t> checksums;
};

// The prefill server's second, if the two sides' settings agree, and again if its ranks change.
struct Offer {
  std::vector<std::vector<RemotePools>> groups;
};

struct Expect {
  Room room;
  uint64_t digest = 0;  // Of what both must have been asked.
};

struct Want {
  Room room;
};

struct Pages {
  Room room;
  int64_t group = 0;
  PageLists pages;
};

struct Done {
  Room room;
};

struct Commit {
  Room room;
  Output first;
};

struct Drop {
  Room room;
  Finish why;
};

// How a request ends here, once its other half has ended for `why`. An abort stays an abort and a
// client's error stays the client's, so that a router retries neither, whichever it hears first.
// Only the servers' own matters get `prefix`.
Finish passed_on(const Finish& why, std::string_view prefix);

using TransferMessage =
    std::variant<Greeting, Offer, Expect, Want, Pages, Done, Commit, Drop, Weights>;

std::string encode_message(const TransferMessage& message);
// Throws an Error for bytes that are no message.
TransferMessage decode_message(std::string_view bytes);

uint64_t digest_of(const Request& request);

}  // namespace shoal::transfer
