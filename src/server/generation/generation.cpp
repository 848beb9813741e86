#include "server/generation/generation.h"

#include "base/growing_claim.h"
#include "server/generation/journal.h"
#include "server/generation/replay.h"
#include "server/service/request_watch.h"

namespace shoal::api {
namespace {

constexpr size_t kPieceBytes = 64 << 10;  // A piece takes no more events once it is this long.
constexpr int64_t kArrivalBytes = 320;
constexpr size_t kArrivalsPerWake = 256;  // Of a whole reply, which needs no more than the last.

// Outputs wait here as tokens, and become JSON only when the client can take it. So a slow reader
// costs memory in proportion to its tokens, even though /generate's events are cumulative.
class Generation final : public http::Reply {
 public:
  Generation(const Service& service, PreparedRequest request, std::shared_ptr<ReplyWriter> writer,
             http::Wake wake)
      : engine_(service.engine),
        experts_per_token_(service.options.experts_per_token),
        watch_(service, request.stream, request.request_id),
        writer_(std::move(writer)),
        stream_(request.stream),
        is_routed_(request.is_routed),
        resumption_(request.resumption.value_or(Resumption())),
        left_out_(std::move(request.left_out)),
        wake_(std::move(wake)),
        sent_(request.sequences.size()),
        unfinished_(request.sequences.size()),
        memory_(std::move(request.memory)),
        held_bytes_(request.fixed_bytes) {
    if (is_routed_ && stream_ && service.options.role != DisaggregationRole::kSends) {
      journal_.emplace(service, request, *writer_, out_);
      held_bytes_ += std::ssize(request.origin.context);
    }
    std::vector<EngineRequest> submissions;
    submissions.reserve(request.sequences.size());
    for (SequenceRequest& sequence : request.sequences) {
      const int64_t index = std::ssize(choices_);
      const bool follows_twin = index > 0 && choices_.back().prompt == sequence.prompt;
      Choice& choice = choices_.emplace_back(index, sequence.id, sequence.prompt);
      choice.versions = std::move(sequence.sent_versions);
      choice.was_handed_over =
          sequence.bootstrap && service.options.role == DisaggregationRole::kReceives;
      if (const auto& syntax = sequence.prompt->syntax) {
        choice.parsed = std::make_unique<ParsedReply>(service, *syntax, request.origin.ids, index);
      }
      EngineRequest& submission = submissions.emplace_back(EngineRequest{
          .name = sequence.id,
          .request = std::move(sequence.request),
          .keep_stop_token_text = sequence.text.no_stop_trim,
          .group = sequence.group,
          .grammar = std::move(sequence.matcher),
          .bootstrap = std::move(sequence.bootstrap),
          .sink = [this, index](Output output) { receive(index, std::move(output), false); },
          .adapter = std::move(sequence.adapter)});
      if (follows_twin) {
        submission.text = submissions[index - 1].text;  // Its stops are compiled already.
      } else if (service.tokenizer) {
        submission.text.emplace(*service.tokenizer, sequence.text);
      }
    }
    if (request.resumption) submissions = resume(std::move(submissions), request.sequences);
    ids_ = watch_.submit(std::move(submissions));
  }

  ~Generation() override { engine_.cancel(ids_); }

  std::optional<http::Piece> next() override {
    std::optional<http::Piece> piece = stream_ ? next_events() : next_whole();
    if (piece) piece->left_out.swap(left_out_);
    return piece;
  }

 private:
  struct Arrival {
    int64_t index = 0;
    Output output;
    Clock::time_point time;
    bool was_sent = false;  // By another server.
  };

  // Gives the submissions that the engine still has a part in.
  std::vector<EngineRequest> resume(std::vector<EngineRequest> all,
                                    std::span<SequenceRequest> sequences) {
    std::vector<EngineRequest> left;
    for (int64_t index = 0; index < std::ssize(all); ++index) {
      SequenceRequest& sequence = sequences[index];
      const auto sink = [this, index](Output output, bool was_sent) {
        receive(index, std::move(output), was_sent);
      };
      if (resume_sequence(all[index], std::move(sequence.sent), sequence.is_aborted, sink))
        left.push_back(std::move(all[index]));
    }
    return left;
  }

  void receive(int64_t index, Output output, bool was_sent) {
    bool worth_waking = stream_ || output.finish;
    {
      const std::scoped_lock lock(mutex_);
      if (overflow_) return;
      try {
        held_bytes_ += kArrivalBytes + held_bytes(output);
        cover(memory_, held_bytes_, "the reply");
        arrivals_.push_back({index, std::move(output), Clock::now(), was_sent});
      } catch (const Error& error) {
        overflow_ = error;
      }
      worth_waking |= overflow_ || arrivals_.size() == kArrivalsPerWake;
    }
    if (worth_waking) wake_();
  }

  // Adds one arrival to its choice. Null if there was none.
  Choice* advance() {
    std::unique_lock lock(mutex_);
    if (overflow_) failure_ = overflow_;
    if (arrivals_.empty() || failure_) return nullptr;
    Arrival arrival = std::move(arrivals_.front());
    arrivals_.pop_front();
    held_bytes_ -= kArrivalBytes;
    lock.unlock();

    Choice& choice = choices_[arrival.index];
    note_version(choice, arrival.output);
    merge(choice.total, std::move(arrival.output));
    if (std::vector<int32_t>& experts = choice.total.experts; !experts.empty()) {
      // Without those of drafts that were not kept.
      experts.resize(std::min(std::ssize(experts), choice.routed_positions() * experts_per_token_));
    }
    if (choice.parsed) choice.parsed->catch_up(choice.total);
    choice.seconds =
        resumption_.seconds + std::chrono::duration<double>(arrival.time - started_).count();
    is_replay_ = arrival.was_sent;
    if (choice.total.finish) note_finish(*choice.total.finish);
    return &choice;
  }

  // Only a choice with no tokens has a span with none.
  void note_version(Choice& choice, const Output& output) const {
    std::vector<WeightSpan>& spans = choice.versions;
    if (spans.empty()) {
      spans.push_back(
          {0, output.weight_version ? *output.weight_version : engine_.weight_version()});
    } else if (output.weight_version && *output.weight_version != spans.back().version &&
               !output.tokens.empty()) {
      spans.push_back({std::ssize(choice.total.tokens), *output.weight_version});
    }
  }

  void note_finish(const Finish& finish) {
    --unfinished_;
    if (finish.reason == Finish::Reason::kFailed) {
      const ErrorKind kind = finish.lacked_room     ? ErrorKind::kUnavailable
                             : finish.field.empty() ? ErrorKind::kFailed
                                                    : ErrorKind::kInvalid;
      failure_ = Error(kind, finish.text, {}, finish.field);
    } else if (is_routed_ && finish.reason == Finish::Reason::kAborted &&
               finish.text.ends_with(kAbortedForShutdown)) {
      failure_ = Error(ErrorKind::kUnavailable, finish.text);
    }
  }

  std::optional<http::Piece> next_whole() {
    if (!ended_) {
      while (advance() != nullptr) {
      }
      if (failure_) return writer_->refusal(*failure_);
      if (unfinished_ > 0) return std::nullopt;
      ended_ = true;
      writer_->whole(choices_, out_);
    }
    return out_.take_piece();
  }

  // Writes the next events, if any are due. False if it must wait.
  bool write_events() {
    Choice* choice = advance();
    if (failure_ || (choice == nullptr && unfinished_ == 0)) {
      failure_ ? writer_->fail(*failure_, out_) : writer_->finish(choices_, out_);
      ended_ = true;
      return true;
    }
    if (choice == nullptr) return false;
    const Output& total = choice->total;
    Sent& sent = sent_[choice->index];
    const auto unsent_tokens = static_cast<int64_t>(total.tokens.size() - sent.tokens);
    if (!total.finish && sent.events > 0 && unsent_tokens < choice->prompt->stream_interval)
      return true;
    writer_->advance(*choice, sent, out_);
    sent = {sent.events + 1, total.tokens.size(), total.text.size()};
    if (is_replay_) {
      pass_over(*choice);
    } else if (journal_ && !out_.empty()) {
      journal_->record(*choice, out_);
    }
    return true;
  }

  // Drops the events that the client has had. Making their lists is part of the writer's work.
  void pass_over(const Choice& choice) {
    while (!out_.empty()) out_.take_piece();
    writer_->number_from(resumption_.events);
    if (journal_) journal_->pass_over(choice);
  }

  std::optional<http::Piece> next_events() {
    http::Piece piece;
    piece.last = false;
    if (!std::exchange(opened_, true)) {
      piece.content_type = "text/event-stream; charset=utf-8";
      out_.take(piece.bytes, SIZE_MAX);
      return piece;
    }
    do {
      out_.take(piece.bytes, kPieceBytes);
    } while (piece.bytes.size() < kPieceBytes && !ended_ && write_events());
    piece.last = ended_ && out_.empty();
    if (failure_) piece.problem = failure_->one_line();
    return piece.bytes.empty() ? std::nullopt : std::optional(std::move(piece));
  }

  Engine& engine_;
  int64_t experts_per_token_;
  RequestWatch watch_;
  std::shared_ptr<ReplyWriter> writer_;
  bool stream_;
  bool is_routed_;
  Resumption resumption_;
  std::string left_out_;
  http::Wake wake_;
  Clock::time_point started_ = Clock::now();
  std::vector<RequestId> ids_;
  std::vector<Choice> choices_;
  std::vector<Sent> sent_;
  size_t unfinished_;
  LazyJson out_;
  std::optional<JournalWriter> journal_;
  bool is_replay_ = false;  // The latest arrival.
  bool opened_ = false;
  bool ended_ = false;  // All that is left to send is in out_.
  std::optional<Error> failure_;

  std::mutex mutex_;
  std::deque<Arrival> arrivals_;
  MemoryClaim memory_;
  int64_t held_bytes_;
  std::optional<Error> overflow_;
};

}  // namespace

std::unique_ptr<http::Reply> start_generation(const Service& service, PreparedRequest request,
                                              std::shared_ptr<ReplyWriter> writer,
                                              http::Wake wake) {
  return std::make_unique<Generation>(service, std::move(request), std::move(writer),
                                      std::move(wake));
}

}  // namespace shoal::api
