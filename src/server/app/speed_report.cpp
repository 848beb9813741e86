#include "server/app/speed_report.h"

#include <fmt/ranges.h>

#include <cmath>

#include "apps/shared/speed_chart.h"
#include "cluster/rank/plan_flags.h"
#include "model/plan/plan_report.h"

namespace shoal {
namespace {

using speed::Cost;
using speed::Prediction;

constexpr std::array kRoleNames{"whole", "prefill", "decode"};
constexpr std::array kCeilingNames{"room", "ttft", "tpot", "saturation", "prefill", "decode"};
constexpr std::array kCeilingTexts{"no more requests fit",
                                   "more requests would break --max-ttft-ms",
                                   "more requests would break --max-tpot-ms",
                                   "more requests would add nothing",
                                   "the prefill servers set the pace",
                                   "the decode servers set the pace"};
// A bound with less than this share of a time goes unmentioned.
constexpr double kLeastShare = 0.15;

const char* name_in(const auto& names, auto value) { return names.at(static_cast<size_t>(value)); }

// Three digits, or more before the point.
std::string figure(double value) {
  if (value >= 99.95) return grouped(std::llround(value));
  return fmt::format("{:.{}f}", value, value >= 9.995 ? 1 : value >= 0.9995 ? 2 : 3);
}

// "memory 61%, launches 24%"
std::string bounds_of(const Cost& cost) {
  std::vector<std::pair<double, const char*>> shares;
  shares.reserve(cost.by_bound.size());
  for (size_t i = 0; i < cost.by_bound.size(); ++i)
    shares.emplace_back(cost.by_bound[i] / cost.seconds(), speed::kBoundNames.at(i));
  std::ranges::stable_sort(shares, std::greater{}, [](const auto& share) { return share.first; });
  std::vector<std::string> named;
  for (const auto& [share, name] : shares) {
    if (share >= kLeastShare) named.push_back(fmt::format("{} {:.0f}%", name, 100 * share));
  }
  return fmt::format("{}", fmt::join(named, ", "));
}

nlohmann::ordered_json cost_json(const std::optional<Cost>& cost) {
  if (!cost) return nullptr;
  nlohmann::ordered_json json{{"ms", 1e3 * cost->seconds()},
                              {"bound", name_in(speed::kBoundNames, cost->bound())}};
  for (size_t i = 0; i < cost->by_bound.size(); ++i)
    json["ms_by_bound"][speed::kBoundNames.at(i)] = 1e3 * cost->by_bound[i];
  for (size_t i = 0; i < cost->by_part.size(); ++i)
    json["ms_by_part"][speed::kPartNames.at(i)] = 1e3 * cost->by_part[i];
  return json;
}

template <class T>
nlohmann::ordered_json value_or_null(const std::optional<T>& value) {
  return value ? nlohmann::ordered_json(*value) : nlohmann::ordered_json();
}

std::optional<double> user_speed(const Prediction& point) {
  if (!point.per_token) return std::nullopt;
  return 1 / point.per_token->seconds();
}

nlohmann::ordered_json prediction_json(const Prediction& point) {
  nlohmann::ordered_json json{{"concurrency", point.concurrency},
                              {"request_throughput", point.requests_a_second},
                              {"input_throughput", point.input_throughput},
                              {"output_throughput", point.output_throughput},
                              {"user_speed", value_or_null(user_speed(point))},
                              {"drafts", point.drafts},
                              {"ceiling", nullptr},
                              {"ttft", cost_json(point.first_token)},
                              {"tpot", cost_json(point.per_token)},
                              {"busy", cost_json(point.busy)}};
  if (point.ceiling) json["ceiling"] = name_in(kCeilingNames, *point.ceiling);
  return json;
}

nlohmann::ordered_json predictions_json(const std::vector<Prediction>& points) {
  auto json = nlohmann::ordered_json::array();
  for (const Prediction& point : points) json.push_back(prediction_json(point));
  return json;
}

// One line for each figure, with what bounds it.
std::string latency_lines(const Prediction& point, std::string_view indent) {
  std::string text;
  if (point.first_token) {
    text += fmt::format("{}{:<16} {} ms; {}\n", indent, "first token",
                        figure(1e3 * point.first_token->seconds()), bounds_of(*point.first_token));
  }
  if (point.per_token) {
    text += fmt::format("{}{:<16} {} tokens/s, or {} ms a token; {}\n", indent, "a user's speed",
                        figure(1 / point.per_token->seconds()),
                        figure(1e3 * point.per_token->seconds()), bounds_of(*point.per_token));
  }
  return text;
}

std::string loaded_lines(const Prediction& point, std::string_view indent) {
  std::vector<std::string> rates;
  if (point.per_token) rates.push_back(figure(point.output_throughput) + " output");
  if (point.first_token) rates.push_back(figure(point.input_throughput) + " input");
  return fmt::format("{}{:<16} {} tokens/s; {}\n{}{}{:<16} {}; {}\n", indent, "throughput",
                     fmt::join(rates, " and "), bounds_of(point.busy), latency_lines(point, indent),
                     indent, "at once", grouped(point.concurrency),
                     name_in(kCeilingTexts, point.ceiling.value_or(speed::Ceiling::kRoom)));
}

std::string table_of(const std::vector<Prediction>& points) {
  const auto row = [](const auto&... cells) {
    return fmt::format("{:>8} {:>16} {:<8} {:>18} {:<8} {:>14} {:>15} {}\n", cells...);
  };
  const auto bound = [](const std::optional<Cost>& cost) {
    return cost ? name_in(speed::kBoundNames, cost->bound()) : "";
  };
  std::string text = row("at once", "first token, ms", "bound", "a user's tokens/s", "bound",
                         "input tokens/s", "output tokens/s", "bound");
  for (const Prediction& point : points) {
    text += row(grouped(point.concurrency),
                point.first_token ? figure(1e3 * point.first_token->seconds()) : "-",
                bound(point.first_token),
                point.per_token ? figure(1 / point.per_token->seconds()) : "-",
                bound(point.per_token), point.first_token ? figure(point.input_throughput) : "-",
                figure(point.output_throughput), bound(point.busy));
  }
  return text;
}

// What every prediction rests on.
SpeedReport premises(const SpeedQuestion& question, const speed::Rates& rates,
                     const StepLimits& limits) {
  const speed::Traffic& traffic = question.traffic;
  const double accepted = speed::accept_length(limits, traffic);
  SpeedReport report;
  report.json = {{"estimate", rates.gpu},
                 {"device", rates.device},
                 {"rates", question.rates_file ? "measured" : "built in"},
                 {"input_len", traffic.input_tokens},
                 {"output_len", traffic.output_tokens},
                 {"accept_length", accepted},
                 {"expert_balancedness", traffic.balancedness},
                 {"max_ttft_ms", value_or_null(question.max_ttft_ms)},
                 {"max_tpot_ms", value_or_null(question.max_tpot_ms)}};
  report.text =
      question.rates_file
          ? fmt::format("Speed, {} from the rates measured on {:?}.\n",
                        rates.gpu ? "ESTIMATED" : "predicted", rates.device)
          : fmt::format("Speed, ESTIMATED from the rates of other projects' kernels on an {}.\n",
                        rates.device);
  if (rates.gpu)
    report.text +=
        "No whole model has been timed in Shoal on GPUs. Other engines reach about two thirds of "
        "such\nestimates of throughput.\n";
  report.text += fmt::format("Requests have {} tokens in and {} out, and no cached prefix.\n",
                             grouped(traffic.input_tokens), grouped(traffic.output_tokens));
  if (limits.draft_tokens > 1) {
    report.text +=
        fmt::format("A step with all of its {} drafts gives a request {:.3g} tokens{}.\n",
                    limits.draft_tokens - 1, accepted,
                    traffic.accept_length ? "" : ", unless --accept-length says otherwise");
  }
  return report;
}

// Marks every point, or only that with so many requests.
void add_line(std::vector<client::ChartPoint>& chart, const std::string& label,
              const std::vector<Prediction>& points, std::optional<int64_t> marked = {}) {
  for (const Prediction& point : points) {
    if (!point.per_token) continue;
    const bool is_marked = marked.value_or(point.concurrency) == point.concurrency;
    chart.push_back({label, is_marked ? grouped(point.concurrency) : "",
                     1 / point.per_token->seconds(), point.output_throughput});
  }
}

std::string chart_of(const std::vector<client::ChartPoint>& points, const SpeedQuestion& question,
                     const speed::Rates& rates, const std::string& model_type, int64_t ranks) {
  if (!question.chart) return {};
  if (points.empty()) {
    throw invalid("--chart draws each user's speed, and these servers make only first tokens",
                  "drop --chart");
  }
  return client::speed_chart(
      fmt::format("{}: {} on {} x {}, {} tokens in and {} out",
                  rates.gpu ? "Estimate" : "Prediction", model_type, ranks, rates.device,
                  grouped(question.traffic.input_tokens), grouped(question.traffic.output_tokens)),
      points);
}

// "TP 16 attn-DP 16 EP 16 overlap"
std::string layout_name(const LayoutOptions& layout, bool overlaps) {
  std::string name = fmt::format("TP {}", layout.tp);
  if (layout.dp > 1) name += fmt::format(" {}DP {}", layout.dp_attention ? "attn-" : "", layout.dp);
  if (layout.ep > 1) name += fmt::format(" EP {}", layout.ep);
  return overlaps ? name + " overlap" : name;
}

std::string deployment_name(const speed::Deployment& deployment) {
  std::vector<std::string> names;
  for (const auto& [servers, options, each] : deployment.fleets) {
    const std::string role =
        options.role == Role::kWhole ? "" : name_in(kRoleNames, options.role) + std::string(" ");
    names.push_back(
        fmt::format("{}{} x {}", role, servers,
                    layout_name(options.layout, options.experts.overlap_tokens.has_value())));
  }
  return fmt::format("{}", fmt::join(names, "; "));
}

// The user's flags, and those that the search chose.
std::string serve_command_of(const PlanOptions& chosen, const PlanOptions& given,
                             const std::string& flags) {
  std::string command;
  if (chosen.dispatch_tokens != PlanOptions().dispatch_tokens)
    command =
        fmt::format("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK={} ", chosen.dispatch_tokens);
  command += "shoal serve " + flags;
  const auto add = [&](bool wanted, const std::string& flag) {
    command += wanted ? " " + flag : "";
  };
  const ExpertExchange exchange = chosen.layout.exchange;
  add(chosen.role != given.role,
      fmt::format("--disaggregation-mode {}", name_in(kRoleNames, chosen.role)));
  add(exchange != ExpertExchange::kGather && exchange != given.layout.exchange,
      exchange == ExpertExchange::kNormal ? "--deepep-mode normal" : "--deepep-mode low_latency");
  add(chosen.chunked_prefill_size != given.chunked_prefill_size,
      fmt::format("--chunked-prefill-size {}", chosen.chunked_prefill_size.value_or(0)));
  add(chosen.experts.overlap_tokens.has_value(), "--enable-two-batch-overlap");
  add(chosen.experts.rebalance != given.experts.rebalance, "--enable-eplb");
  return command + " " + layout_flags(chosen.layout);
}

}  // namespace

SpeedReport report_server(speed::ServerModel& server, const SpeedQuestion& question,
                          const speed::Rates& rates) {
  const MemoryPlan& plan = server.plan();
  std::vector<Prediction> points;
  points.reserve(question.concurrencies.size());
  for (const int64_t requests : question.concurrencies) points.push_back(server.at(requests));
  if (points.empty()) points = server.sweep();
  const Prediction alone = server.at(1);
  const std::optional<Prediction> best = server.best(question.limits());

  SpeedReport report = premises(question, rates, plan.limits);
  report.json["one_user"] = prediction_json(alone);
  report.json["best"] = best ? prediction_json(*best) : nullptr;
  report.json["points"] = predictions_json(points);
  report.text += fmt::format(
      "After each figure stands what bounds it.\n\none user\n{}\nthe most throughput\n{}\n{}",
      latency_lines(alone, "  "),
      best ? loaded_lines(*best, "  ")
           : fmt::format("  Even one user breaks --max-{}-ms; raise it, or rank other layouts with "
                         "--gpus.\n",
                         name_in(kCeilingNames, alone.breaks(question.limits()).value())),
      table_of(points));
  const int64_t round =
      plan.limits.low_latency_tokens * plan.limits.lanes * plan.layout.world_size();
  const int64_t running =
      std::min(std::ranges::max(points, {}, &Prediction::concurrency).concurrency,
               plan.limits.requests * plan.layout.attention_groups * plan.layout.replicas);
  if (round > 0 && running > round) {
    report.text += fmt::format(
        "\nPast {} tokens in a decode step, its exchanges take more than one round. Raise\n"
        "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK to avoid that.\n",
        grouped(round));
  }
  std::vector<client::ChartPoint> chart;
  add_line(chart, "requests at once", points);
  report.chart = chart_of(chart, question, rates, plan.model.model_type, plan.layout.world_size());
  return report;
}

SpeedReport report_ranking(const speed::Search& search, const SpeedQuestion& question,
                           const std::string& flags) {
  const std::vector<speed::Deployment> ranking = speed::rank_deployments(search);
  const int64_t all_gpus = search.nodes * search.node_ranks;
  const MemoryPlan first =
      make_plan(search.model, ranking[0].fleets[0].options, search.hardware, search.sizing);
  SpeedReport report = premises(question, search.rates, first.limits);
  report.text += fmt::format(
      "After each figure stands what bounds it.\n\nDeployments on {} GPUs, {} to a node, most "
      "throughput first:\n",
      all_gpus, search.node_ranks);
  std::vector<client::ChartPoint> chart;
  bool needs_router = false;
  for (int place = 0; const auto& deployment : ranking) {
    const std::string name = fmt::format("{}) {}", ++place, deployment_name(deployment));
    report.text += fmt::format("\n{}\n{}", name, loaded_lines(deployment.total, "   "));
    nlohmann::ordered_json json = prediction_json(deployment.total);
    int64_t gpus = 0;
    for (const speed::Fleet& fleet : deployment.fleets) {
      const std::string command = serve_command_of(fleet.options, search.options, flags);
      const int64_t each = fleet.options.layout.world_size();
      gpus += fleet.gpus();
      report.text +=
          fmt::format("   {} server{} of {} GPU{}:\n     {}\n", fleet.servers,
                      fleet.servers == 1 ? "" : "s", each, each == 1 ? "" : "s", command);
      json["servers"].push_back({{"role", name_in(kRoleNames, fleet.options.role)},
                                 {"count", fleet.servers},
                                 {"world_size", each},
                                 {"command", command},
                                 {"each", prediction_json(fleet.each)}});
      needs_router |= fleet.servers > 1 || fleet.options.role != Role::kWhole;
    }
    if (gpus < all_gpus)
      report.text += fmt::format("   It leaves {} of the GPUs idle.\n", all_gpus - gpus);
    json["gpus"] = gpus;
    json["points"] = predictions_json(deployment.curve);
    report.json["deployments"].push_back(json);
    add_line(chart, name, deployment.curve, deployment.total.concurrency);
  }
  if (question.max_ttft_ms || question.max_tpot_ms) {
    report.text +=
        "\nThe limits hold up to the requests at once that are shown. The router's\n"
        "--max-concurrent-requests, or a server's --max-running-requests, keeps to that.\n";
  }
  if (needs_router) {
    report.text +=
        "\nSeveral servers go behind `shoal router`, with --worker-urls or with --prefill and "
        "--decode.\n";
  }
  report.chart = chart_of(chart, question, search.rates, search.model.model_type, all_gpus);
  return report;
}

}  // namespace shoal
