#include "runtime/speed/server_model.h"

#include <bit>
#include <cmath>

#include "model/plan/size_kv.h"
#include "runtime/speed/step_timer.h"
#include "runtime/step/stages.h"

namespace shoal::speed {
namespace {

// That a drafter's token is right, if those before it were. What NGRAM finds depends on the text.
constexpr double kAssumedDraftChance = 0.7;
// What a token costs the busiest of the host's threads that serve all groups.
constexpr double kHostSecondsAToken = 1e-6;
// Of a prompt that takes many steps, those that are timed.
constexpr int64_t kTimedChunks = 4;
// Twice the requests are not worth it for less than this much more throughput.
constexpr double kLeastGain = 1.02;
// A search ends once it knows the number of requests to one part in this many.
constexpr int64_t kSearchResolution = 32;

// A request keeps its drafts up to the first that is wrong, and gains one token more.
double tokens_gained(double chance, int64_t drafts) {
  double tokens = 1;
  for (int64_t i = 0; i < drafts; ++i) tokens = 1 + chance * tokens;
  return tokens;
}

double chance_that_gains(double tokens, int64_t drafts) {
  double low = 0;
  for (int bit = 1; bit < 40; ++bit) {
    if (const double chance = low + std::ldexp(1, -bit); tokens_gained(chance, drafts) <= tokens)
      low = chance;
  }
  return low;
}

// The last count from `low` for which `holds`, which must be so for `low` and not for `high`.
int64_t last_that(int64_t low, int64_t high, const auto& holds) {
  while (high - low > std::max<int64_t>(low / kSearchResolution, 1)) {
    const int64_t middle = std::midpoint(low, high);
    (holds(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace

double accept_length(const StepLimits& limits, const Traffic& traffic) {
  const double assumed =
      limits.mtp ? tokens_gained(kAssumedDraftChance, limits.draft_tokens - 1) : 1;
  return traffic.accept_length.value_or(assumed);
}

ServerModel::ServerModel(MemoryPlan plan, Role role, const Sizing& sizing, const Rates& rates,
                         const Traffic& traffic)
    : plan_(std::move(plan)),
      role_(role),
      traffic_(traffic),
      room_(requests_that_fit(plan_, length())),
      draft_chance_(
          chance_that_gains(accept_length(plan_.limits, traffic), plan_.limits.draft_tokens - 1)) {
  if (room_ == 0) {
    throw invalid(fmt::format("a request of {} tokens does not fit: the longest that does has {}",
                              length(), plan_.longest_request()),
                  "lower --input-len or --output-len");
  }
  if (accept_length(plan_.limits, traffic) > real(plan_.limits.draft_tokens)) {
    throw invalid(fmt::format("--accept-length is {}, and a step gives a request {} at most",
                              accept_length(plan_.limits, traffic), plan_.limits.draft_tokens),
                  "lower it, or add drafts with --speculative-algorithm and its flags");
  }
  if (role == Role::kDecode && traffic.output_tokens == 1) {
    throw invalid("with --output-len 1, a decode server has nothing to do", "use 2 or more");
  }
  require_links(rates, plan_.layout.ranks, plan_.layout.nodes);
  timer_ = std::make_unique<StepTimer>(plan_, sizing, rates, traffic.balancedness);
}

ServerModel::~ServerModel() = default;

int64_t ServerModel::length() const {
  return traffic_.input_tokens + (role_ == Role::kPrefill ? 1 : traffic_.output_tokens);
}

double ServerModel::tokens_a_step(int64_t drafts) const {
  return std::min(tokens_gained(draft_chance_, drafts), real(traffic_.output_tokens - 1));
}

// Halfway through the output.
StepShape ServerModel::decoding(const Batch& batch, int64_t drafts) const {
  return {batch.groups, batch.requests, traffic_.input_tokens + traffic_.output_tokens / 2, drafts};
}

Cost ServerModel::decode_step(const Batch& batch, int64_t drafts) {
  Cost step = timer_->time(decoding(batch, drafts));
  const double tokens =
      real(batch.requests * batch.groups * plan_.layout.replicas) * tokens_a_step(drafts);
  step.add(Part::kWaiting, Bound::kHost,
           std::max(tokens * kHostSecondsAToken - step.seconds(), 0.0));
  return step;
}

// The engine gives up drafts that cost more than they gain. Gives how many stay, and their step.
std::pair<int64_t, Cost> ServerModel::choose_drafts(const Batch& batch) {
  const StepLimits& limits = plan_.limits;
  const bool can_draft =
      draft_chance_ > 0 && (!limits.mtp || batch.requests <= limits.drafting_rows());
  const int64_t most =
      can_draft ? std::min(limits.draft_tokens - 1, (traffic_.output_tokens - 1) / 2) : 0;
  std::pair chosen(most, decode_step(batch, most));
  for (int64_t drafts = most - 1; drafts >= 0; --drafts) {
    const Cost step = decode_step(batch, drafts);
    const double speed = tokens_a_step(drafts) / step.seconds();
    if (speed > tokens_a_step(chosen.first) / chosen.second.seconds()) chosen = {drafts, step};
  }
  return chosen;
}

// The mean step that adds so many prompt tokens to `shape`.
Cost ServerModel::prompt_step(StepShape shape, int64_t prompt_tokens) {
  const int64_t input = traffic_.input_tokens;
  if (prompt_tokens >= input) {
    shape.chunks.assign(prompt_tokens / input, {0, input, true});
    if (const int64_t rest = prompt_tokens % input)
      shape.chunks.push_back({(input - rest) / 2, rest});
    shape.decodes = std::min(shape.decodes, plan_.limits.requests - std::ssize(shape.chunks));
    return timer_->time(shape);
  }
  const int64_t steps = ceil_div(input, prompt_tokens);
  const int64_t timed = std::min(steps, kTimedChunks);
  shape.decodes = std::min(shape.decodes, plan_.limits.requests - 1);
  Cost mean;
  for (int64_t i = 0; i < timed; ++i) {
    const int64_t first =
        (input - prompt_tokens) * ((2 * i + 1) * steps - timed) / (2 * timed * (steps - 1));
    shape.chunks = {{first, prompt_tokens, first + prompt_tokens == input}};
    mean = mean + timer_->time(shape) * (1 / real(timed));
  }
  return mean;
}

// Requests that arrive together end together, so a round of them has as few steps with prompts as
// the chunk allows. A request waits for the steps in flight, takes its own, and then decodes beside
// the other prompts and after them. The rates that it gives are those of one request in each round.
Prediction ServerModel::running(const Batch& batch) {
  const bool decodes = role_ != Role::kPrefill && traffic_.output_tokens > 1;
  const auto [drafts, step] = decodes ? choose_drafts(batch) : std::pair<int64_t, Cost>();
  const double later_tokens = decodes ? real(traffic_.output_tokens - 1) : 0;
  const double decode_steps = decodes ? later_tokens / tokens_a_step(drafts) : 0;
  Prediction found{.drafts = drafts};
  Cost decode = step * decode_steps;
  if (role_ != Role::kDecode) {
    const int64_t input = traffic_.input_tokens;
    const int64_t chunk = plan_.limits.prefill_tokens;
    const int64_t chunks = ceil_div(input, chunk_in_stages(input, chunk, plan_.layout.stages));
    const int64_t own = ceil_div(input, chunk);
    const int64_t in_flight = drafts > 0 ? 1 : kMaxStepsInFlight;
    // An idle server starts on the first prompt without waiting for the others.
    const bool has_leader =
        batch.requests > 1 && own == 1 && (batch.requests - 1) * input <= in_flight * chunk;
    const int64_t tokens = (batch.requests - (has_leader ? 1 : 0)) * input;
    const int64_t all = ceil_div(tokens, chunk);
    // If prompts fill every step, those of the others do not fit within a request's decode.
    const double shared = std::min(real(std::max<int64_t>(all - own - in_flight, 0)), decode_steps);
    const Batch beside{batch.groups, std::llround(real(batch.requests) * shared / real(all))};
    const Cost mixed = prompt_step(decoding(beside, drafts), ceil_div(tokens, all));
    found.first_token = mixed * (real(all) - shared);
    decode = mixed * shared + step * (decode_steps - shared);
    if (has_leader) found.first_token = prompt_step({batch.groups}, input) + mixed * real(all);
    if (has_leader && batch.requests == 2 && decodes) {
      // Their median is their mean. The leader waits for the other's last step, not for its prompt.
      const Cost moved = mixed * 0.5 + step * -0.5;
      found.first_token = *found.first_token + moved * -1;
      decode = decode + moved;
    }
    // A prompt's chunks fill the stages that no other batch does.
    found.first_token =
        *found.first_token * (real(chunks + batch.stages - 1) / real(chunks * batch.stages));
  }
  if (decodes) found.per_token = decode * (1 / later_tokens);
  found.busy = decode + found.first_token.value_or(Cost{});
  found.concurrency = 1;
  found.requests_a_second = 1 / found.busy.seconds();
  const double prompts = found.first_token ? found.requests_a_second : 0;
  found.input_throughput = prompts * real(traffic_.input_tokens);
  found.output_throughput = prompts + found.requests_a_second * later_tokens;
  return found;
}

Prediction ServerModel::at(int64_t concurrency) {
  if (const auto found = known_.find(concurrency); found != known_.end()) return found->second;
  const int64_t admitted = std::min(concurrency, room_ * groups());
  const int64_t each = ceil_div(admitted, groups());
  const int64_t batches = std::min(each, plan_.layout.stages);
  Prediction found = running({ceil_div(admitted, each * plan_.layout.replicas),
                              ceil_div(each, batches), plan_.layout.stages / batches})
                         .times(real(admitted));
  found.concurrency = concurrency;
  if (found.first_token) {
    found.first_token->add(Part::kWaiting, Bound::kQueue,
                           real(concurrency - admitted) / found.requests_a_second);
  }
  return known_[concurrency] = found;
}

std::vector<Prediction> ServerModel::sweep() {
  std::vector<Prediction> points;
  if (groups() > 1) points.push_back(at(1));
  for (int64_t each = 1; each < room_; each *= 2) points.push_back(at(each * groups()));
  points.push_back(at(room_ * groups()));
  return points;
}

std::optional<Prediction> ServerModel::best(const LatencyLimits& limits) {
  const auto with_each = [&](int64_t requests) {
    return at(std::max<int64_t>(requests * groups(), 1));
  };
  const auto is_within = [&](int64_t requests) { return !with_each(requests).breaks(limits); };
  int64_t most = room_;
  Ceiling ceiling = Ceiling::kRoom;
  if (!is_within(room_)) {
    if (!is_within(0)) return std::nullopt;
    most = last_that(0, room_, is_within);
    ceiling =
        known_.upper_bound(with_each(most).concurrency)->second.breaks(limits).value_or(ceiling);
  }
  // Fewer may be as fast: the device is saturated, or they just fill a graph or a round.
  const double least = with_each(most).requests_a_second / kLeastGain;
  while (most > 1) {
    const auto fewer = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(most - 1)));
    if (with_each(fewer).requests_a_second < least || !is_within(fewer)) break;
    if (2 * fewer == most || ceiling == Ceiling::kRoom) ceiling = Ceiling::kSaturation;
    most = fewer;
  }
  Prediction found = with_each(most);
  found.ceiling = ceiling;
  return found;
}

Prediction ServerModel::keeping_up_with(double requests_a_second, const Prediction& most) {
  const int64_t each = most.concurrency / groups();
  if (each <= 1) return most;
  const auto keeps_up = [&](int64_t requests) {
    return at(requests * groups()).requests_a_second >= requests_a_second;
  };
  int64_t enough = each;
  last_that(0, each, [&](int64_t requests) {
    if (!keeps_up(requests)) return true;
    enough = requests;
    return false;
  });
  return at(enough * groups());
}

}  // namespace shoal::speed
