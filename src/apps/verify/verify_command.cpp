// `shoal verify`: does a server give the answers of another, or of a record?

#include "apps/verify/verify_command.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "apps/shared/client_flags.h"
#include "apps/verify/verify_distance.h"
#include "apps/verify/verify_prompts.h"
#include "apps/verify/verify_record.h"
#include "apps/verify/verify_runs.h"
#include "base/error.h"

namespace shoal {
namespace {

using client::Answer;
using client::Comparison;
using client::Phase;
using client::Record;
using client::RemoteServer;
using Json = nlohmann::ordered_json;

struct VerifyOptions {
  std::optional<std::string> url;
  client::ClientOptions connection{.timeout = std::chrono::seconds(300)};
  std::optional<std::string> against;
  std::optional<std::string> record;
  std::optional<std::string> save;
  double tolerance = 0.02;
  bool as_json = false;
};

struct Check {
  const char* load;
  const char* phase;
  Comparison result;
};

void check_usage(const VerifyOptions& options) {
  if (!options.url) {
    throw invalid("--url is required",
                  "give the server to check, as in --url localhost:30000 or --port 30000");
  }
  if (std::ranges::count(std::array{options.against.has_value(), options.record.has_value(),
                                    options.save.has_value()},
                         true) != 1) {
    throw invalid("give exactly one of --against, --record and --save",
                  "see `shoal verify --help`");
  }
}

RemoteServer server_at(const VerifyOptions& options, const std::string& url) {
  return RemoteServer(options.connection.client_of(http::parse_server_url(url)));
}

// One model's token ids may be past the end of another's vocabulary, so none is sent before this.
void check_same_kind(const client::ModelIdentity& found, const client::ModelIdentity& expected) {
  if (found.type.empty() || expected.type.empty() || found.type == expected.type) return;
  throw invalid(
      fmt::format("the server has another model: {:?} of type {:?}, not {:?} of type {:?}",
                  found.path, found.type, expected.path, expected.type),
      "compare it with a server or a record of the same model");
}

// Asks `source` for the answers that `model`'s server should give.
Record make_record(const RemoteServer& source, const client::ModelIdentity& model) {
  Record record;
  record.model = source.model();
  check_same_kind(model, record.model);
  record.answers = client::answer_alone(source, client::built_in_prompts(source));
  return record;
}

std::vector<Check> run_checks(const RemoteServer& server, const Record& expected,
                              double tolerance) {
  std::vector<client::Prompt> prompts(expected.answers.size());
  std::ranges::transform(expected.answers, prompts.begin(), &Answer::prompt);
  std::vector<Check> checks;
  for (const auto& [load, run] : {std::pair("alone", &client::answer_alone),
                                  std::pair("under load", &client::answer_under_load)}) {
    const std::vector<Answer> found = run(server, prompts);
    checks.push_back(
        {load, "prefill", client::compare(expected.answers, found, Phase::kPrefill, tolerance)});
    checks.push_back(
        {load, "decode", client::compare(expected.answers, found, Phase::kDecode, tolerance)});
  }
  return checks;
}

Json check_json(const Check& check) {
  const Comparison& result = check.result;
  const auto entry = [](const client::ScoredToken& scored) {
    return Json{{"token", scored.token}, {"logprob", scored.logprob}};
  };
  Json difference;
  if (const auto& first = result.first_difference) {
    difference = {{"prompt", first->prompt},
                  {"position", first->position},
                  {"expected", entry(first->expected)},
                  {"found", entry(first->found)}};
  }
  return {{"load", check.load},
          {"phase", check.phase},
          {"agrees", result.agrees},
          {"positions", result.positions},
          {"distance", result.distance},
          {"worst_request", result.worst_request},
          {"first_difference", std::move(difference)}};
}

void print_json(const std::vector<Check>& checks, double tolerance, bool agrees) {
  Json report{{"agrees", agrees}, {"tolerance", tolerance}};
  for (const Check& check : checks) report["checks"].push_back(check_json(check));
  fmt::print("{}\n", report.dump(2));
}

void print_table(const std::vector<Check>& checks, double tolerance) {
  fmt::print("{:<19} {:>9} {:>9} {:>14}\n", "", "positions", "distance", "worst request");
  for (const auto& [load, phase, result] : checks) {
    const char* verdict = result.agrees ? "agrees" : result.positions > 0 ? "DIFFERS" : "UNTESTED";
    fmt::print("{:<11} {:<7} {:>9} {:>9.4f} {:>14.4f}  {}\n", load, phase, result.positions,
               result.distance, result.worst_request, verdict);
  }
  fmt::print("{:<29} {:>9.4f} {:>14.4f}{}\n\n", "tolerance", tolerance,
             client::kRequestAllowance * tolerance, tolerance == 0 ? "  equal bits" : "");

  // A check that failed says more than a near-tie in one that passed.
  const Check& shown = *std::ranges::min_element(checks, {}, [](const Check& check) {
    return std::pair(!check.result.first_difference, check.result.agrees);
  });
  if (const auto& first = shown.result.first_difference) {
    fmt::print(
        "First token that differs: prompt {}, position {} ({}, {})\n"
        "  expected token {} with log-probability {:.9g}\n"
        "  found    token {} with log-probability {:.9g}\n",
        first->prompt, first->position, shown.load, shown.phase, first->expected.token,
        first->expected.logprob, first->found.token, first->found.logprob);
  } else {
    fmt::print("No token differs.\n");
  }
}

Error disagreement(const VerifyOptions& options, const RemoteServer& server,
                   const client::ModelIdentity& model, const Record& expected) {
  std::string cause =
      options.save ? fmt::format("{} differs from itself, so no record was saved", server.url())
                   : fmt::format("{} differs from {:?}", server.url(),
                                 options.record ? *options.record : *options.against);
  if (model.path != expected.model.path) {
    cause += fmt::format("\nit serves {:?}, and the expected answers are from {:?}", model.path,
                         expected.model.path);
  }
  return failure(cause, options.tolerance == 0
                            ? "equal bits need one back end and --enable-deterministic-inference"
                            : "check the weights, then drop parallel flags until it agrees");
}

void run_verify(const VerifyOptions& options) {
  check_usage(options);
  const double tolerance = options.tolerance;
  const RemoteServer server = server_at(options, *options.url);
  const RemoteServer source = options.against ? server_at(options, *options.against) : server;
  const std::optional<std::string>& save = options.save;
  if (save) client::check_can_save(*save);
  std::optional<Record> expected;
  if (options.record) expected = client::load_record(*options.record);

  const client::ModelIdentity model = server.model();
  if (expected) {
    check_same_kind(model, expected->model);
  } else {
    expected = make_record(source, model);
  }
  const std::vector<Check> checks = run_checks(server, *expected, tolerance);
  const bool agrees = std::ranges::all_of(checks, &Comparison::agrees, &Check::result);
  std::optional<Error> unsaved;  // The result is printed all the same.
  try {
    if (agrees && save) client::save_record(*expected, *save);
  } catch (const Error& error) {
    unsaved = error;
  }

  if (options.as_json) {
    print_json(checks, tolerance, agrees);
  } else {
    print_table(checks, tolerance);
    if (agrees && save && !unsaved) fmt::print("Saved {:?}.\n", *save);
  }
  if (agrees && !unsaved) return;
  std::fflush(stdout);  // So that the error follows the table in a shared log.
  throw unsaved ? *unsaved : disagreement(options, server, model, *expected);
}

}  // namespace

CommandBody verify_command(FlagTable& flags) {
  auto& options = flags.keep<VerifyOptions>();
  flags.section("Servers");
  flags
      .text("url=URL", options.url,
            "the server to check; required, unless --host or --port is given")
      .bare();
  client::declare_client_flags(flags, options.connection, options.url);
  flags.section("What to compare it with; give one");
  flags.text("against=URL", options.against, "another server, which gets the same --api-key");
  flags.text("record=FILE", options.record, "a record that --save wrote");
  flags.text("save=FILE", options.save,
             "the server itself, and save its answers as a record if it agrees");
  flags.section("Result");
  flags.real("tolerance=NATS", options.tolerance, 0, 100,
             "how far log-probabilities may differ on average; 0 demands equal bits");
  flags.sets("json", options.as_json, "print the result as JSON");
  return [&] { run_verify(options); };
}

}  // namespace shoal
