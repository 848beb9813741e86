#include "server/generation/generation.h"

#include <iterator>

#include "server/service/request_watch.h"

namespace shoal::api {
namespace {

constexpr size_t kPieceBytes = 16 << 10;  // A piece takes no more events once it is this long.
constexpr int64_t kArrivalBytes = 320;
constexpr size_t kArrivalsPerWake = 256;  // Of a whole reply, which needs no more than the last.

template <class T>
void append(std::vector<T>& to, std::vector<T>& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

void merge(Output& total, Output more) {
  append(total.tokens, more.tokens);
  append(total.scores, more.scores);
  append(total.prompt_scores, more.prompt_scores);
  total.text += more.text;
  total.cached_tokens = more.cached_tokens;
  total.preemptions = more.preemptions;
  total.drafts = more.drafts;
  total.finish = std::move(more.finish);
}

// Outputs wait here as tokens, and become JSON only when the client can take it. So a slow reader
// costs memory in proportion to its tokens, even though /generate's events are cumulative.
class Generation final : public http::Reply {
 public:
  Generation(const Service& service, PreparedRequest request, std::shared_ptr<ReplyWriter> writer,
             http::Wake wake)
      : engine_(service.engine),
        watch_(service, request.stream, request.request_id),
        writer_(std::move(writer)),
        stream_(request.stream),
        left_out_(std::move(request.left_out)),
        wake_(std::move(wake)),
        sent_(request.sequences.size()),
        unfinished_(request.sequences.size()),
        memory_(std::move(request.memory)),
        held_bytes_(request.fixed_bytes) {
    std::vector<EngineRequest> submissions;
    submissions.reserve(request.sequences.size());
    for (SequenceRequest& sequence : request.sequences) {
      const int64_t index = std::ssize(choices_);
      const bool follows_twin = index > 0 && choices_.back().prompt == sequence.prompt;
      Choice& choice = choices_.emplace_back(index, sequence.id, sequence.prompt);
      choice.was_handed_over =
          sequence.bootstrap && service.options.role == DisaggregationRole::kReceives;
      if (const auto& syntax = sequence.prompt->syntax) {
        choice.parsed = std::make_unique<ParsedReply>(service, *syntax);
      }
      EngineRequest& submission = submissions.emplace_back(EngineRequest{
          .name = sequence.id,
          .request = std::move(sequence.request),
          .keep_stop_token_text = sequence.text.no_stop_trim,
          .group = sequence.group,
          .grammar = std::move(sequence.matcher),
          .bootstrap = std::move(sequence.bootstrap),
          .sink = [this, index](Output output) { receive(index, std::move(output)); }});
      if (follows_twin) {
        submission.text = submissions[index - 1].text;  // Its stops are compiled already.
      } else if (service.tokenizer) {
        submission.text.emplace(*service.tokenizer, sequence.text);
      }
    }
    ids_ = watch_.submit(std::move(submissions));
  }

  ~Generation() override { engine_.cancel(ids_); }

  std::optional<http::Piece> next() override {
    std::optional<http::Piece> piece = stream_ ? next_events() : next_whole();
    if (piece) piece->left_out = std::exchange(left_out_, {});
    return piece;
  }

 private:
  struct Arrival {
    int64_t index = 0;
    Output output;
    Clock::time_point time;
  };

  void receive(int64_t index, Output output) {
    bool worth_waking = stream_ || output.finish;
    {
      const std::scoped_lock lock(mutex_);
      if (overflow_) return;
      try {
        held_bytes_ += kArrivalBytes + held_bytes(output);
        if (held_bytes_ > memory_.bytes()) {
          if (!memory_.try_resize(held_bytes_ + held_bytes_ / 8 + 16 * kKiB)) {
            memory_.resize(held_bytes_, "the reply");
          }
        }
        arrivals_.push_back({index, std::move(output), Clock::now()});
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
    merge(choice.total, std::move(arrival.output));
    if (choice.parsed) choice.parsed->catch_up(choice.total);
    choice.seconds = std::chrono::duration<double>(arrival.time - started_).count();
    if (const auto& finish = choice.total.finish) {
      --unfinished_;
      if (finish->reason == Finish::Reason::kFailed) {
        const ErrorKind kind = finish->lacked_room     ? ErrorKind::kUnavailable
                               : finish->field.empty() ? ErrorKind::kFailed
                                                       : ErrorKind::kInvalid;
        failure_ = Error(kind, finish->text, {}, finish->field);
      }
    }
    return &choice;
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
    if (total.finish || sent.events == 0 || unsent_tokens >= choice->prompt->stream_interval) {
      writer_->advance(*choice, sent, out_);
      sent = {sent.events + 1, total.tokens.size(), total.text.size()};
    }
    return true;
  }

  std::optional<http::Piece> next_events() {
    http::Piece piece;
    piece.content_type = "text/event-stream; charset=utf-8";
    piece.last = false;
    if (!std::exchange(opened_, true)) return piece;
    do {
      out_.take(piece.bytes, kPieceBytes);
    } while (piece.bytes.size() < kPieceBytes && !ended_ && write_events());
    piece.last = ended_ && out_.empty();
    if (failure_) piece.problem = failure_->one_line();
    return piece.bytes.empty() ? std::nullopt : std::optional(std::move(piece));
  }

  Engine& engine_;
  RequestWatch watch_;
  std::shared_ptr<ReplyWriter> writer_;
  bool stream_;
  std::string left_out_;
  http::Wake wake_;
  Clock::time_point started_ = Clock::now();
  std::vector<RequestId> ids_;
  std::vector<Choice> choices_;
  std::vector<Sent> sent_;
  size_t unfinished_;
  LazyJson out_;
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
