#include "apps/bench/bench_report.h"

#include <cmath>

#include "apps/shared/read_json.h"
#include "base/text_file.h"

namespace shoal::client {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kFormat = "shoal-bench";
constexpr int64_t kVersion = 1;
constexpr size_t kMostFailuresShown = 5;

// A time, and how often it was seen.
using Samples = std::vector<std::pair<double, int64_t>>;

std::optional<Spread> spread_of(Samples samples) {
  if (samples.empty()) return std::nullopt;
  std::ranges::sort(samples);
  double sum = 0;
  int64_t count = 0;
  for (auto& [seconds, times] : samples) {  // Each count becomes a running total.
    sum += seconds * static_cast<double>(times);
    times = count += times;
  }
  const auto at = [&](double place) {
    return std::ranges::upper_bound(samples, std::lround(place), {}, &Samples::value_type::second)
        ->first;
  };
  const auto percentile = [&](double share) {
    const double place = share * static_cast<double>(count - 1);
    return 1000 * std::lerp(at(std::floor(place)), at(std::ceil(place)), place - std::floor(place));
  };
  return Spread{1000 * sum / static_cast<double>(count), percentile(0.5), percentile(0.9),
                percentile(0.99), percentile(1)};
}

// Three figures, or more before the point.
std::string cell(std::optional<double> value) {
  if (!value) return "-";
  return fmt::format("{:.{}f}", *value, *value < 10 ? 2 : *value < 100 ? 1 : 0);
}

std::string cells(const std::optional<Spread>& spread) {
  const auto of = [&](double Spread::* field) { return spread ? cell(*spread.*field) : "-"; };
  return fmt::format("{:>7} {:>6} {:>6}", of(&Spread::p50), of(&Spread::p90), of(&Spread::p99));
}

std::string pace_text(const Pace& pace) {
  std::string open = pace.concurrency ? std::to_string(*pace.concurrency) : "";
  if (!pace.rate) return open;
  return fmt::format("{}/s{}{}", *pace.rate, pace.concurrency ? ", " : "", open);
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json spread_json(const std::optional<Spread>& spread) {
  if (!spread) return nullptr;
  return {{"mean", spread->mean},
          {"p50", spread->p50},
          {"p90", spread->p90},
          {"p99", spread->p99},
          {"max", spread->max}};
}

TurnFigures turn_figures(const Load& load, bool later) {
  TurnFigures turns;
  Samples first_token;
  for (const Timing& timing : load.timings) {
    if (timing.is_later_turn != later || !timing.failure.empty()) continue;
    ++turns.completed;
    turns.input_tokens += timing.prompt_tokens;
    turns.cached_tokens += timing.cached_tokens.value_or(0);
    first_token.emplace_back(timing.first_token, 1);
  }
  turns.first_token = spread_of(std::move(first_token));
  return turns;
}

// Of a whole run, or of some of its turns.
template <class Figures>
std::optional<double> cached_share(const RunFigures& run, const Figures& part) {
  if (!run.counts_cached || part.input_tokens == 0) return std::nullopt;
  return static_cast<double>(part.cached_tokens) / static_cast<double>(part.input_tokens);
}

std::string turns_line(const RunFigures& run, const TurnFigures& turns, const char* which) {
  if (!turns.first_token) return "";
  const std::optional<double> share = cached_share(run, turns);
  return fmt::format(
      "  {} turns: {} tokens in on average, {}; first token at p50 {} ms, p90 {}, p99 {}\n", which,
      turns.input_tokens / turns.completed,
      share ? fmt::format("{:.1f}% cached", 100 * *share) : "none reported as cached",
      cell(turns.first_token->p50), cell(turns.first_token->p90), cell(turns.first_token->p99));
}

Json turns_json(const RunFigures& run, size_t which) {
  if (run.turns.empty()) return nullptr;
  const TurnFigures& turns = run.turns[which];
  return {{"completed", turns.completed},
          {"input_tokens", turns.input_tokens},
          {"cached_tokens", turns.cached_tokens},
          {"cached_share", or_null(cached_share(run, turns))},
          {"ttft_ms", spread_json(turns.first_token)}};
}

}  // namespace

std::optional<double> RunFigures::user_speed() const {
  return per_token && per_token->p50 > 0 ? std::optional(1000 / per_token->p50) : std::nullopt;
}

RunFigures figures_of(const std::string& label, const Pace& pace, const Load& load) {
  RunFigures run{label, pace, load.seconds};
  Samples first_token;
  Samples between_tokens;
  Samples per_token;
  Samples end_to_end;
  for (const Timing& timing : load.timings) {
    if (!timing.failure.empty()) {
      ++run.failed;
      ++run.failures[timing.failure];
      continue;
    }
    ++run.completed;
    run.input_tokens += timing.prompt_tokens;
    run.cached_tokens += timing.cached_tokens.value_or(0);
    run.counts_cached |= timing.cached_tokens.has_value();
    run.output_tokens += timing.new_tokens;
    first_token.emplace_back(timing.first_token, 1);
    end_to_end.emplace_back(timing.end, 1);
    for (const Timing::Gap& gap : timing.gaps)
      between_tokens.emplace_back(gap.seconds_each, gap.tokens);
    if (timing.new_tokens > 1) {
      per_token.emplace_back(
          (timing.end - timing.first_token) / static_cast<double>(timing.new_tokens - 1), 1);
    }
  }
  run.first_token = spread_of(std::move(first_token));
  run.between_tokens = spread_of(std::move(between_tokens));
  run.per_token = spread_of(std::move(per_token));
  run.end_to_end = spread_of(std::move(end_to_end));
  if (std::ranges::any_of(load.timings, &Timing::is_later_turn)) {
    run.turns = {turn_figures(load, false), turn_figures(load, true)};
  }
  return run;
}

std::string table_heading(size_t label_width) {
  return fmt::format("{0:{1}} {0:8} {2:^20} {3:^23} {4:>21} {5:>21}\n", "", label_width, "requests",
                     "tokens a second", "first token, ms", "between tokens, ms") +
         fmt::format("{0:{1}} {2:>8} {3:>6} {4:>6} {5:>6} {6:>8} {7:>7} {8:>6} {9} {9}\n", "server",
                     label_width, "load", "done", "failed", "a sec", "in", "out", "a user",
                     "    p50    p90    p99");
}

std::string table_row(const RunFigures& run, size_t label_width) {
  std::string row = fmt::format(
      "{:{}} {:>8} {:>6} {:>6} {:>6} {:>8} {:>7} {:>6} {} {}\n", run.label, label_width,
      pace_text(run.pace), run.completed, run.failed, cell(run.per_second(run.completed)),
      cell(run.per_second(run.input_tokens)), cell(run.per_second(run.output_tokens)),
      cell(run.user_speed()), cells(run.first_token), cells(run.between_tokens));
  if (!run.turns.empty()) {
    row += turns_line(run, run.turns[0], "first") + turns_line(run, run.turns[1], "later");
  }
  std::vector<std::pair<std::string, int64_t>> failures(run.failures.begin(), run.failures.end());
  std::ranges::stable_sort(failures, std::greater(),
                           [](const auto& entry) { return entry.second; });
  for (size_t i = 0; i < std::min(failures.size(), kMostFailuresShown); ++i) {
    row += fmt::format("  {} failed: {}\n", failures[i].second, failures[i].first);
  }
  if (failures.size() > kMostFailuresShown) {
    row += fmt::format("  and {} other reasons\n", failures.size() - kMostFailuresShown);
  }
  return row;
}

Json run_json(const RunFigures& run, const BenchServer& server) {
  return {{"label", run.label},
          {"url", server.url.text()},
          {"route", route_of(server.asking.api)},
          {"model", server.asking.model},
          {"max_concurrency", or_null(run.pace.concurrency)},
          {"request_rate", or_null(run.pace.rate)},
          {"seconds", run.seconds},
          {"completed", run.completed},
          {"failed", run.failed},
          {"failures", run.failures},
          {"input_tokens", run.input_tokens},
          {"cached_tokens", run.cached_tokens},
          {"cached_share", or_null(cached_share(run, run))},
          {"output_tokens", run.output_tokens},
          {"request_throughput", run.per_second(run.completed)},
          {"input_throughput", run.per_second(run.input_tokens)},
          {"output_throughput", run.per_second(run.output_tokens)},
          {"user_speed", or_null(run.user_speed())},
          {"ttft_ms", spread_json(run.first_token)},
          {"itl_ms", spread_json(run.between_tokens)},
          {"tpot_ms", spread_json(run.per_token)},
          {"e2e_latency_ms", spread_json(run.end_to_end)},
          {"first_turns", turns_json(run, 0)},
          {"later_turns", turns_json(run, 1)}};
}

Json report_json(Json workload, Json runs) {
  return {{"format", kFormat},
          {"version", kVersion},
          {"workload", std::move(workload)},
          {"runs", std::move(runs)}};
}

std::vector<ChartPoint> points_of(const nlohmann::json& report) {
  if (!report.contains("format") || report["format"] != kFormat) {
    throw Malformed("it is not a report of `shoal bench`");
  }
  if (report.at("version") != kVersion) {
    throw Malformed(fmt::format("this Shoal reads only version {}", kVersion));
  }
  std::vector<ChartPoint> points;
  for (const nlohmann::json& run : report.at("runs")) {
    if (run.at("user_speed").is_null()) continue;
    Pace pace;
    if (!run.at("max_concurrency").is_null())
      pace.concurrency = run["max_concurrency"].get<int64_t>();
    if (!run.at("request_rate").is_null()) pace.rate = run["request_rate"].get<double>();
    const ChartPoint point{run.at("label").get<std::string>(), pace_text(pace),
                           run["user_speed"].get<double>(),
                           run.at("output_throughput").get<double>()};
    for (const double speed : {point.user_speed, point.throughput}) {
      if (speed < 1e-12 || speed > 1e12) throw Malformed("a speed is out of range");
    }
    points.push_back(point);
  }
  return points;
}

std::vector<ChartPoint> points_in_file(const std::filesystem::path& file) {
  return read_json([&] { return points_of(nlohmann::json::parse(read_text_file(file))); },
                   [&](const std::string& reason) {
                     return invalid(fmt::format("cannot use {:?}: {}", file.string(), reason),
                                    "give a file from this version's --output-file");
                   });
}

}  // namespace shoal::client
