#include "server/service/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>

#include "base/line_queue.h"
#include "server/service/service.h"
#include "server/service/token_tally.h"

namespace shoal::api {
namespace {

using prometheus::Counter;
using prometheus::Histogram;
using prometheus::MetricType;
using Bounds = Histogram::BucketBoundaries;

constexpr const char* kPrefix = "sglang:";

// Six steps to each power of ten, from 10^first to 10^last, unless the operator chose others.
Bounds decades(int first, int last, const Bounds& chosen = {}) {
  if (!chosen.empty()) return chosen;
  Bounds bounds;
  for (int power = first; power <= last; ++power) {
    for (const char* digits : {"1", "1.5", "2", "3", "5", "7"}) {
      bounds.push_back(std::stod(fmt::format("{}e{}", digits, power)));
      if (power == last) break;
    }
  }
  return bounds;
}

// The labels of the group's first rank. SGLang gives `dp_rank` only where there are several.
MetricLabels labels_of_group(const MetricsOptions& options, int64_t group, int64_t groups) {
  const Placement& at = options.placement;
  const int64_t rank = group * at.ranks_per_group % at.ranks_per_replica;
  MetricLabels labels{{"tp_rank", std::to_string(rank)},
                      {"pp_rank", "0"},
                      {"moe_ep_rank", std::to_string(rank / at.ranks_per_expert_group)}};
  if (groups > 1) labels["dp_rank"] = std::to_string(group);
  return labels;
}

struct GroupFigure {
  const char* name;
  MetricType type;
  const char* help;
  double value;
  const char* mode = nullptr;
};

std::vector<GroupFigure> figures_of(const GroupStatus& group, const ServiceOptions& service) {
  using enum MetricType;
  const SchedulerLoad& load = group.load;
  const auto count = [](int64_t value) { return static_cast<double>(value); };
  const double used = count(load.held_pages * service.page_size);
  constexpr const char* kProgress = "Tokens by the work that they took.";
  std::vector<GroupFigure> figures{
      {"num_running_reqs", Gauge, "Requests in the batch.", count(load.running)},
      {"num_queue_reqs", Gauge, "Requests waiting for a place.", count(load.waiting)},
      {"num_used_tokens", Gauge, "KV tokens that requests hold.", used},
      {"max_total_num_tokens", Gauge, "KV tokens in the pool.", count(service.kv_tokens)},
      {"token_usage", Gauge, "The fullest pool's share that requests hold.", load.fullest_usage()},
      {"gen_throughput", Gauge, "Tokens generated a second lately; 0 when idle.",
       load.running > 0 ? group.recent.generated_per_second : 0},
      {"cache_hit_rate", Gauge, "The cached share of recent prompts.", group.recent.cache_hit_rate},
      {"num_retracted_reqs", Gauge, "Recent preemptions.", count(group.recent.preemptions)},
      {"num_retracted_requests_total", Counter, "Preemptions.", count(load.preemptions)},
      {"spec_accept_length", Gauge, "Tokens from a request's decode step lately, with speculation.",
       group.recent.drafts.tokens_per_step()},
      {"spec_accept_rate", Gauge, "The kept share of recent drafts.",
       group.recent.drafts.kept_share()},
      {"num_overlapped_steps_total", Counter, "Steps that ran as two halves.",
       count(group.halved_steps)},
      {"evicted_tokens_total", Counter, "Tokens pushed out of the prefix cache.",
       count(load.evicted_pages * service.page_size)},
      {"realtime_tokens_total", Counter, kProgress, count(load.prompt_tokens - load.cached_tokens),
       "prefill_compute"},
      {"realtime_tokens_total", Counter, kProgress, count(load.cached_tokens), "prefill_cache"},
      {"realtime_tokens_total", Counter, kProgress, count(load.generated_tokens), "decode"},
  };
  if (load.window_pages > 0 || load.slots > 0) {
    figures.push_back({"full_token_usage", Gauge, "The share of full pages that requests hold.",
                       load.full_usage()});
  }
  if (load.slots > 0) {
    const int64_t held = load.held_slots + load.held_checkpoints;
    figures.insert(
        figures.end(),
        {{"mamba_usage", Gauge, "The share of recurrent state's slots that requests hold.",
          load.slot_usage()},
         {"mamba_used_tokens", Gauge, "Slots and checkpoints that requests hold.", count(held)},
         {"mamba_evictable_tokens", Gauge, "Checkpoints that are only cached.",
          count(load.evictable_checkpoints)},
         {"mamba_available_tokens", Gauge, "Free slots and checkpoints.",
          count(load.slots + load.checkpoints - held - load.evictable_checkpoints)},
         {"mamba_recomputed_tokens_total", Counter,
          "Cached prompt tokens that were computed again for want of a checkpoint.",
          count(load.unsaved_tokens)}});
  }
  const auto tokens = [&](int64_t pages) { return count(pages * service.page_size); };
  if (service.has_host_tier) {
    figures.insert(figures.end(),
                   {{"hicache_host_total_tokens", Gauge, "Tokens that the host tier can hold.",
                     tokens(load.host_pages)},
                    {"hicache_host_used_tokens", Gauge, "Tokens in the host tier.",
                     tokens(load.cached_host_pages)},
                    {"hicache_backup_tokens_total", Counter,
                     "Tokens copied from the device to the host.", tokens(load.stored_pages)},
                    {"load_back_tokens_total", Counter,
                     "Tokens copied from the host to the device.", tokens(load.loaded_pages)}});
  }
  if (service.has_disk_tier) {
    figures.insert(figures.end(), {{"backuped_tokens_total", Counter,
                                    "Tokens written to the disk tier.", tokens(load.written_pages)},
                                   {"prefetched_tokens_total", Counter,
                                    "Tokens read from the disk tier.", tokens(load.read_pages)},
                                   {"hicache_storage_failures_total", Counter,
                                    "Prefixes that the disk tier read or wrote only in part.",
                                    count(load.disk_failures)}});
  }
  if (load.window_pages == 0) return figures;
  const int64_t free_pages =
      load.window_pages - load.held_window_pages - load.evictable_window_pages;
  figures.insert(
      figures.end(),
      {{"swa_token_usage", Gauge, "The share of window pages that requests hold.",
        load.window_usage()},
       {"swa_used_tokens", Gauge, "Tokens of window pages that requests hold.",
        tokens(load.held_window_pages)},
       {"swa_evictable_tokens", Gauge, "Tokens of window pages that are only cached.",
        tokens(load.evictable_window_pages)},
       {"swa_available_tokens", Gauge, "Tokens of free window pages.", tokens(free_pages)},
       {"max_total_num_tokens_swa", Gauge, "Tokens of all window pages.",
        tokens(load.window_pages)}});
  return figures;
}

std::vector<GroupFigure> figures_of(const BalanceStatus& balance) {
  return {
      {"eplb_balancedness", MetricType::Gauge, "The ranks' mean load over the largest, lately.",
       balance.balancedness},
      {"eplb_moved_experts_total", MetricType::Counter,
       "Experts copied to a rank that lacked them, or from its host to its GPU.",
       static_cast<double>(balance.moved_experts)},
      {"eplb_resident_share", MetricType::Gauge,
       "The share of choices, lately, whose expert was not offloaded.", balance.resident_share}};
}

std::vector<GroupFigure> figures_of(const RankHealth& rank) {
  using enum MetricType;
  return {
      {"rank_serving", Gauge, "1 unless the rank is lost.", rank.is_serving ? 1.0 : 0.0},
      {"rank_losses_total", Counter, "Times that it was lost, or failed to start again.",
       static_cast<double>(rank.losses)},
      {"rank_straggling", Gauge, "1 while it keeps the others waiting.",
       rank.is_straggler ? 1.0 : 0.0},
      {"rank_wait_seconds_total", Counter, "Time that it waited for the others.",
       rank.wait_seconds},
      {"rank_delay_seconds_total", Counter, "Time that they waited for it.", rank.delay_seconds}};
}

std::vector<GroupFigure> figures_of(const KvTransferStatus& kv_transfer, bool sends) {
  using enum MetricType;
  const auto count = [](int64_t value) { return static_cast<double>(value); };
  std::vector<GroupFigure> figures{
      {sends ? "num_prefill_prealloc_queue_reqs" : "num_decode_prealloc_queue_reqs", Gauge,
       "Requests waiting for the decode server's pages.", count(kv_transfer.waiting)},
      {sends ? "num_prefill_inflight_queue_reqs" : "num_decode_transfer_queue_reqs", Gauge,
       "Requests being computed or moved.", count(kv_transfer.moving)},
      {"num_bootstrap_failed_reqs_total", Counter, "Requests that ended while waiting.",
       count(kv_transfer.failed_waiting)},
      {"num_transfer_failed_reqs_total", Counter, "Requests that ended on their way.",
       count(kv_transfer.failed_moving)}};
  if (sends) return figures;
  const double seconds = kv_transfer.last_seconds;
  figures.push_back({"kv_transfer_latency_ms", Gauge,
                     "The time spent reading the last request's pages.", 1e3 * seconds});
  figures.push_back({"kv_transfer_speed_gb_s", Gauge, "Its speed.",
                     seconds > 0 ? count(kv_transfer.last_bytes) / seconds / 1e9 : 0});
  figures.push_back({"kv_transfer_total_mb", Gauge, "Its size, in MiB.",
                     count(kv_transfer.last_bytes) / (1 << 20)});
  return figures;
}

// Makes series that all carry the server's labels.
class Catalogue {
 public:
  explicit Catalogue(const ServiceOptions& service) : common_(service.monitoring.metrics->labels) {
    const char* type = service.role == DisaggregationRole::kNone    ? "unified"
                       : service.role == DisaggregationRole::kSends ? "prefill"
                                                                    : "decode";
    common_.insert({{"model_name", service.model_name}, {"engine_type", type}});
  }

  template <class Builder>
  auto& family(Builder builder, const char* name, const char* help) {
    return builder.Name(std::string(kPrefix) + name).Help(help).Labels(common_).Register(registry_);
  }
  Counter& counter(const char* name, const char* help, const MetricLabels& labels = {}) {
    return family(prometheus::BuildCounter(), name, help).Add(labels);
  }
  Histogram& histogram(const char* name, const char* help, const Bounds& bounds,
                       const MetricLabels& labels = {}) {
    return family(prometheus::BuildHistogram(), name, help).Add(labels, bounds);
  }

  // Adds a value that is not kept here, to its family among `families`.
  void add(std::vector<prometheus::MetricFamily>& families, const GroupFigure& figure,
           MetricLabels labels) const {
    const std::string name = std::string(kPrefix) + figure.name;
    auto home = std::ranges::find(families, name, &prometheus::MetricFamily::name);
    if (home == families.end()) home = families.insert(home, {name, figure.help, figure.type});
    prometheus::ClientMetric& metric = home->metric.emplace_back();
    metric.counter.value = metric.gauge.value = figure.value;
    labels.insert(common_.begin(), common_.end());
    if (figure.mode != nullptr) labels["mode"] = figure.mode;
    for (const auto& [key, value] : labels) metric.label.push_back({key, value});
  }
  std::vector<prometheus::MetricFamily> collect() const { return registry_.Collect(); }

 private:
  MetricLabels common_;
  prometheus::Registry registry_;
};

// The series that streamed and whole replies have apart.
struct ByStreaming {
  ByStreaming(Catalogue& all, const MetricsOptions& options, const MetricLabels& labels)
      : requests(all.counter("num_requests_total", "Requests completed.", labels)),
        prompt_tokens(all.counter("prompt_tokens_total", "Prompt tokens, cached too.", labels)),
        generated(all.counter("generation_tokens_total", "Tokens generated.", labels)),
        first_token(all.histogram("time_to_first_token_seconds",
                                  "From queueing to the first token.",
                                  decades(-3, 3, options.first_token_buckets), labels)),
        latency(all.histogram("e2e_request_latency_seconds", "From queueing to completion.",
                              decades(-2, 4, options.request_buckets), labels)) {}

  Counter& requests;
  Counter& prompt_tokens;
  Counter& generated;
  Histogram& first_token;
  Histogram& latency;
};

}  // namespace

struct Metrics::Series {
  const ServiceOptions& service;
  const MetricsOptions& options = *service.monitoring.metrics;
  Catalogue all{service};
  std::array<ByStreaming, 2> by_streaming{ByStreaming(all, options, {{"is_streaming", "false"}}),
                                          ByStreaming(all, options, {{"is_streaming", "true"}})};
  Counter* cached_in(const char* source, bool exists) {
    if (!exists) return nullptr;
    return &all.counter("cached_tokens_total", "Prompt tokens found in the cache.",
                        {{"cache_source", source}});
  }
  Counter* cached_on_device = cached_in("device", true);
  Counter* cached_on_host = cached_in("host", service.has_host_tier);
  Counter* cached_on_disk = cached_in("storage", service.has_disk_tier);
  Counter& aborted =
      all.counter("num_aborted_requests_total", "Requests abandoned, aborted, shed or failed.");
  TokenTally tokens{decades(-3, 1, options.between_token_buckets)};  // Since the last scrape.
  Histogram& between_tokens = all.histogram("inter_token_latency_seconds",
                                            "Between one request's tokens.", tokens.gap_bounds());
  Histogram& prompt_lengths =
      all.histogram("prompt_tokens_histogram", "Completed requests' prompts.", decades(1, 6));
  Histogram& output_lengths =
      all.histogram("generation_tokens_histogram", "Completed requests' outputs.", decades(1, 6));
  prometheus::Family<Counter>& responses =
      all.family(prometheus::BuildCounter(), "http_responses_total", "Responses begun.");
  std::vector<MetricLabels> group_labels;
  std::vector<Histogram*> queue_times;
};

Metrics::Metrics(const ServiceOptions& service) : series_(new Series{service}) {
  for (int64_t group = 0; group < service.groups; ++group) {
    series_->group_labels.push_back(labels_of_group(series_->options, group, service.groups));
    series_->queue_times.push_back(
        &series_->all.histogram("queue_time_seconds", "From queueing to the first step.",
                                decades(-3, 3), series_->group_labels.back()));
  }
  series_->all.family(prometheus::BuildGauge(), "engine_startup_time", "Seconds until ready.")
      .Add({})
      .Set(std::chrono::duration<double>(Clock::now() - series_->options.launched).count());
}

Metrics::~Metrics() = default;

void Metrics::count_response(std::string_view route, int status) {
  series_->responses
      .Add({{"endpoint", std::string(route)}, {"status_code", std::to_string(status)}})
      .Increment();
}

void Metrics::count_start(int64_t group, double waited) {
  series_->queue_times[group]->Observe(waited);
}

void Metrics::count_first_output(bool stream, int64_t prompt_tokens, const Output& output,
                                 double waited) {
  ByStreaming& series = series_->by_streaming[stream ? 1 : 0];
  series.prompt_tokens.Increment(static_cast<double>(prompt_tokens));
  series.first_token.Observe(waited);
  // A decode server reports the prefill server's hits, and has none of its tiers.
  int64_t on_device = output.cached_tokens;
  for (const auto& [counter, tokens] : {std::pair(series_->cached_on_host, output.tier_tokens.host),
                                        {series_->cached_on_disk, output.tier_tokens.disk}}) {
    if (counter == nullptr) continue;
    counter->Increment(static_cast<double>(tokens));
    on_device -= tokens;
  }
  series_->cached_on_device->Increment(static_cast<double>(on_device));
}

void Metrics::count_tokens(bool stream, int64_t tokens, std::optional<double> gap) {
  series_->tokens.count(stream, tokens, gap);
}

void Metrics::count_finish(bool stream, int64_t prompt_tokens, int64_t tokens, double took) {
  ByStreaming& series = series_->by_streaming[stream ? 1 : 0];
  series.requests.Increment();
  series.latency.Observe(took);
  series_->prompt_lengths.Observe(static_cast<double>(prompt_tokens));
  series_->output_lengths.Observe(static_cast<double>(tokens));
}

void Metrics::count_abort() { series_->aborted.Increment(); }

std::string Metrics::scrape(const EngineStatus& status, const MemoryBudget& memory,
                            const TokenCache& token_cache) const {
  const TokenTally::Counts recent = series_->tokens.take();
  for (const size_t i : {0, 1}) series_->by_streaming[i].generated.Increment(recent.tokens[i]);
  series_->between_tokens.ObserveMultiple(recent.gaps, recent.gap_seconds);
  std::vector<prometheus::MetricFamily> families = series_->all.collect();
  for (size_t group = 0; group < status.groups.size(); ++group) {
    for (const GroupFigure& figure : figures_of(status.groups[group], series_->service)) {
      series_->all.add(families, figure, series_->group_labels[group]);
    }
  }
  for (size_t replica = 0; replica < status.balance.size(); ++replica) {
    const size_t group = replica * status.groups.size() / status.balance.size();
    for (const GroupFigure& figure : figures_of(status.balance[replica])) {
      series_->all.add(families, figure, series_->group_labels[group]);
    }
  }
  if (series_->options.ranks) {
    const ClusterHealth ranks = series_->options.ranks();
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      for (const GroupFigure& figure : figures_of(ranks[rank]))
        series_->all.add(families, figure, {{"rank", std::to_string(rank)}});
    }
    series_->all.add(families,
                     {"num_moved_requests_total", MetricType::Counter,
                      "Requests that went on in another group when theirs was lost.",
                      static_cast<double>(status.moved_requests)},
                     {});
  }
  if (const auto& kv_transfer = status.kv_transfer) {
    const bool sends = series_->service.role == DisaggregationRole::kSends;
    for (const GroupFigure& figure : figures_of(*kv_transfer, sends))
      series_->all.add(families, figure, {});
  }
  series_->all.add(families,
                   {"request_memory_used_bytes", MetricType::Gauge, "Of --request-memory-gib.",
                    static_cast<double>(memory.claimed())},
                   {});
  series_->all.add(families,
                   {"tokenizer_cached_tokens_total", MetricType::Counter,
                    "Prompt tokens that were not tokenised again.",
                    static_cast<double>(token_cache.reused_tokens())},
                   {});
  series_->all.add(
      families,
      {"log_lines_dropped_total", MetricType::Counter, "Lines that the log's reader did not take.",
       static_cast<double>(LineQueue::all_dropped())},
      {});
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace shoal::api
