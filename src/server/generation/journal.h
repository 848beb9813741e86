#pragma once

// A stream's journal: what another server needs to go on with it. docs/router.md has the format.

#include <map>
#include <set>

#include "server/generation/prepare.h"

namespace shoal::api {

// What a request's journal header asks for.
struct JournalRequest {
  explicit JournalRequest(const http::Request& request);  // Throws an Error.

  bool is_wanted = false;
  std::string_view records;  // Empty, unless the request resumes a stream.
  std::string_view body;     // What follows them.
};

// Adds records to a stream. Each covers the events since the one before.
class JournalWriter {
 public:
  // Writes the first. `request` must still have its sequences.
  JournalWriter(const Service& service, const PreparedRequest& request, const ReplyWriter& writer,
                LazyJson& out);

  // After the events that brought the client up to all of `choice`.
  void record(const Choice& choice, LazyJson& out);
  // After a replay of what earlier records cover.
  void pass_over(const Choice& choice);

 private:
  using Counts = std::array<int64_t, 5>;

  struct Recorded {
    bool any = false;
    size_t tokens = 0;
    Counts counts{};
    size_t versions = 0;
  };

  const ReplyWriter& writer_;
  std::vector<Recorded> recorded_;  // By choice.
};

// A journal as a router gives it back.
class Journal {
 public:
  // Throws an Error unless the records are well formed, and their ids in range.
  Journal(const Service& service, std::string_view records);

  const Origin& origin() const { return origin_; }
  // Makes the request go on where the client stands. Throws an Error if it is not the one that the
  // journal tells of, as this server reads it.
  void resume(PreparedRequest& request, const ReplyWriter& writer) &&;

 private:
  void read_opening(const Json& record);
  void read_tokens(const Json& record);
  void read_note(const Json& record);
  TokenId read_token(const Json& value) const;
  void read_scores(const Json& positions, std::vector<PositionScores>& scores) const;

  const Service& service_;
  MemoryClaim memory_;
  int64_t held_bytes_ = 0;
  Origin origin_;
  uint64_t digest_ = 0;
  std::vector<uint64_t> seeds_;
  std::map<size_t, Output> sent_;  // By choice.
  std::map<size_t, std::vector<WeightSpan>> versions_;
  Resumption resumption_;
  std::set<std::string> aborted_;
  bool all_aborted_ = false;
};

}  // namespace shoal::api
