#include "apps/bench/bench_options.h"

#include <cmath>
#include <random>

#include "base/error.h"

namespace shoal::client {
namespace {

constexpr int64_t kMostLength = 1 << 24;
constexpr int64_t kTokensAfterPrefix = 128;
constexpr int64_t kAgentPrefixTokens = 4096;

void settle_agents(const FlagTable& flags, BenchOptions& options) {
  AgentWorkload& agents = options.agents;
  if (options.prompts) {
    throw invalid("--num-prompts does not size an agent workload", "use --sessions and --turns");
  }
  if (agents.sessions * agents.turns > kMostRequests) {
    throw invalid(fmt::format("{} sessions of {} turns are over the limit of {} requests in a run",
                              agents.sessions, agents.turns, kMostRequests),
                  "lower --sessions or --turns");
  }
  if (!flags.given(&agents.first_input_tokens)) {
    agents.first_input_tokens = options.random.input_tokens;
  }
  if (!flags.given(&options.random.prefix_tokens))
    options.random.prefix_tokens = kAgentPrefixTokens;
}

void settle_dataset(const FlagTable& flags, const FlagSection& of_agents, BenchOptions& options) {
  RandomWorkload& random = options.random;
  const bool has_prefix = flags.given(&random.prefix_tokens);
  const Flag* agent_flag = flags.first_given(of_agents);
  options.fixes_output = flags.given(&random.output_tokens);
  if (options.dataset.empty()) {
    options.dataset = options.dataset_file    ? "jsonl"
                      : agent_flag != nullptr ? "agent"
                      : has_prefix            ? "shared-prefix"
                                              : "random";
  }
  const bool reads_file = options.dataset == "jsonl" || options.dataset == "sharegpt";
  if (options.dataset_file.has_value() != reads_file) {
    throw invalid("--dataset-path goes with --dataset-name jsonl or sharegpt",
                  reads_file ? "give the file; nothing is downloaded" : "drop one of the two");
  }
  if (options.longest_conversation && !reads_file) {
    throw invalid("--sharegpt-context-len needs conversations", "add --dataset-path FILE");
  }
  if (options.has_agents()) return settle_agents(flags, options);
  if (agent_flag != nullptr) {
    throw invalid(agent_flag->source + " is for the agent workload", "use --dataset-name agent");
  }
  if (options.dataset.ends_with("prefix")) {
    if (!flags.given(&random.input_tokens)) random.input_tokens = kTokensAfterPrefix;
    return;
  }
  if (has_prefix || flags.given(&random.groups)) {
    throw invalid("only shared-prefix prompts have a prefix", "add --dataset-name shared-prefix");
  }
  random.prefix_tokens = 0;
  random.groups = 1;
}

void declare_request_flags(FlagTable& flags, BenchOptions& options) {
  RandomWorkload& random = options.random;
  options.seed = std::random_device()();
  flags.section("Requests");
  flags
      .choice("dataset-name=NAME", options.dataset,
              {"random", "random-ids", "shared-prefix", "generated-shared-prefix", "agent", "jsonl",
               "sharegpt"},
              "the kind of prompts")
      .by_default("random, unless other flags imply a kind");
  flags.text("dataset-path=FILE", options.dataset_file,
             "a JSONL file with one request on each line, or ShareGPT's conversations");
  flags
      .integer("sharegpt-context-len=N", options.longest_conversation, 1, kMostLength,
               "leave out conversations whose question and answer have more tokens")
      .by_default("no limit");
  flags.integer(
      "input-len|random-input-len|gsp-question-len=N", random.input_tokens, 1, kMostLength,
      "random tokens in a prompt or an agent's turn; with shared-prefix the default is 128");
  flags.integer("output-len|random-output-len|gsp-output-len|sharegpt-output-len=N",
                random.output_tokens, 1, kMostLength, "tokens to generate");
  flags.real("range-ratio|random-range-ratio=SHARE", random.range_ratio, 0, 1,
             "draw each length from this share of it up to all of it");
  flags.integer("prefix-len|gsp-system-prompt-len=N", random.prefix_tokens, 0, kMostLength,
                "tokens in a shared prefix; for agents the default is 4096");
  flags.integer("prefix-groups|gsp-num-groups=N", random.groups, 1, kMostLength,
                "different shared prefixes");
  flags.integer("vocab-size=N", random.vocabulary, 1, kMostLength,
                "random token ids stay below this");
  flags.integer("seed=N", options.seed, 0, UINT32_MAX, "seeds the prompts and their arrival times")
      .by_default("random");
  flags.clears("disable-ignore-eos", options.ignore_eos, "let the model end its replies early");
  flags.text("extra-request-body=JSON", options.extra_body,
             "merged into each request; null removes a key");

  AgentWorkload& agents = options.agents;
  const FlagSection of_agents = flags.section("The agent workload");
  flags.integer("sessions=N", agents.sessions, 1, kMostRequests, "conversations in each run");
  flags.integer("turns=N", agents.turns, 1, kMostRequests, "requests in a session");
  flags
      .integer("first-input-len=N", agents.first_input_tokens, 1, kMostLength,
               "a session's own tokens in its first turn, after the shared prefix")
      .by_default("--input-len");
  flags.real("pause=SECONDS", agents.pause_seconds, 0, 3600,
             "the mean time from a reply to its session's next turn");
  flags.then([&, of_agents] { settle_dataset(flags, of_agents, options); });
}

}  // namespace

void declare_bench_flags(FlagTable& flags, BenchOptions& options) {
  flags.section("Servers");
  flags.text("url|base-url&URL", options.urls, "the servers to load, one at a time").bare();
  flags.text("label&NAME", options.labels, "a name for each server").by_default("its address");
  flags.choice("backend=NAME", options.backend,
               {"auto", "sglang", "openai", "openai-chat", "sglang-oai", "sglang-oai-chat", "vllm",
                "vllm-chat"},
               "the API to call; auto takes SGLang's own if the server has it");
  flags.text("model=NAME", options.model, "the model to ask OpenAI's routes for")
      .by_default("the first that the server lists");
  declare_client_flags(flags, options.connection, options.urls);
  declare_request_flags(flags, options);

  flags.section("Load");
  flags
      .integer("max-concurrency|concurrency+N", options.concurrencies, 1, kMostRequests,
               "requests open at once; each value gets a run")
      .by_default("1, or no limit with --request-rate or agents");
  flags.real("request-rate+RATE", options.rates, 1e-6, HUGE_VAL,
             "Poisson arrivals a second; each value gets a run");
  flags.integer("num-prompts=N", options.prompts, 1, kMostRequests, "requests in each run")
      .by_default("4 times the concurrency, 30 s of arrivals, or a whole JSONL file");
  flags.integer("warmup-requests=N", options.warm_ups, 0, kMostRequests,
                "requests that are sent first and not counted");
  flags.sets("flush-cache", options.flush_cache, "empty the server's prefix cache before each run");

  flags.section("Results");
  flags.sets("json", options.as_json, "print JSON in place of the table");
  flags.text("output-file=FILE", options.output_file, "save the results as JSON");
  flags.text("chart=FILE", options.chart, "draw throughput against each user's speed, as SVG");
  flags.text("compare&FILE", options.earlier_runs, "saved results to add to the chart");
  flags.text("title=TEXT", options.title, "the chart's title").by_default("the workload");
}

}  // namespace shoal::client
