#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/arithmetic.h"
#include "text/output/parsed_reply.h"

namespace shoal {

// NOLINTNEXTLINE(misc-use-internal-linkage): GoogleTest looks for it beside the type.
void PrintTo(const ParsedReply& reply, std::ostream* out) {
  *out << fmt::format("reasoning {:?}, content {:?}", reply.reasoning, reply.content);
  for (const auto& [name, arguments] : reply.calls)
    *out << fmt::format(", {}({})", name, arguments);
  *out << (reply.cut_off ? ", cut off" : "");
}

namespace {

using enum ReasoningStart;

ReplyFormat calls_in(std::string_view name, ReasoningStart reasoning = kNever) {
  ReplyFormat format{.reasoning = reasoning, .calls = find_tool_format(name)};
  format.tags = format.calls->reply_tags;
  using namespace grammar;
  format.tools = std::make_shared<std::vector<ToolSignature>>(
      std::vector<ToolSignature>{{"write", {{"path", {kString}}, {"text", {kString}}}},
                                 {"read", {{"path", {kString}}}},
                                 {"set",
                                  {{"text", {kString}},
                                   {"count", {kInteger}},
                                   {"on", {kBoolean}},
                                   {"list", {kArray}},
                                   {"note", {kString | kNull}},
                                   {"id", {kString | kInteger}},
                                   {"any", {}},
                                   {"level", {kString | kNull, {"None"}}}}}});
  return format;
}

// Whole, cut in two at every byte, and a byte at a time.
void expect_parse(const ReplyFormat& format, const std::string& text, const ParsedReply& expected) {
  SCOPED_TRACE(text);
  std::vector<size_t> cuts(text.size() + 1);
  std::iota(cuts.begin(), cuts.end(), 0);
  for (const size_t& cut : cuts) {
    ASSERT_EQ(parse_in_pieces(format, text, {&cut, 1}), expected) << "cut at " << cut;
  }
  ASSERT_EQ(parse_in_pieces(format, text, cuts), expected);
}

std::string v3_call(const std::string& name, const std::string& arguments) {
  return "<｜tool▁call▁begin｜>function<｜tool▁sep｜>" + name + "\n```json\n" + arguments +
         "\n```<｜tool▁call▁end｜>";
}

std::string v31_call(const std::string& name, const std::string& arguments) {
  return "<｜tool▁call▁begin｜>" + name + "<｜tool▁sep｜>" + arguments + "<｜tool▁call▁end｜>";
}

std::string deepseek_block(const std::string& calls) {
  return "<｜tool▁calls▁begin｜>" + calls + "<｜tool▁calls▁end｜>";
}

std::string kimi_call(const std::string& id, const std::string& arguments) {
  return "<|tool_call_begin|>" + id + "<|tool_call_argument_begin|>" + arguments +
         "<|tool_call_end|>";
}

std::string kimi_block(const std::string& calls) {
  return "<|tool_calls_section_begin|>" + calls + "<|tool_calls_section_end|>";
}

std::string qwen_call(const std::string& name, const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"" + name + R"(", "arguments": )" + arguments +
         "}\n</tool_call>";
}

std::string dsml_call(const std::string& name, const std::string& body) {
  return "<｜DSML｜invoke name=\"" + name + "\">\n" + body + "\n</｜DSML｜invoke>\n";
}

std::string dsml_parameter(const std::string& name, bool is_string, const std::string& value) {
  return fmt::format(R"(<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>)", name,
                     is_string, value);
}

std::string dsml_block(const std::string& calls) {
  return "\n\n<｜DSML｜function_calls>\n" + calls + "</｜DSML｜function_calls>";
}

// Two calls in each format, all with the same JSON arguments.
std::vector<std::pair<std::string, std::string>> in_each_format(const std::string& name,
                                                                const std::string& json) {
  return {{"deepseekv3", deepseek_block(v3_call(name, json) + "\n" + v3_call("g", json))},
          {"deepseekv31", deepseek_block(v31_call(name, json) + v31_call("g", json))},
          {"deepseekv32", dsml_block(dsml_call(name, json) + dsml_call("g", json))},
          {"kimi_k2", kimi_block(kimi_call("functions." + name + ":0", json) +
                                 kimi_call("functions.g:1", json))},
          {"qwen25", "\n" + qwen_call(name, json) + "\n" + qwen_call("g", json)}};
}

TEST(Calls, ArgumentsArriveWholeAndUnchangedInEveryFormat) {
  for (const std::string json : {
           R"({"code": 123})",
           "{}",
           "{\n  \"city\": \"北京 🌧\",\n  \"days\": [1, {\"a\": null}]\n}",
           R"({"text": "} \" { \\", "name": "x", "arguments": {"name": "y"}})",
           R"({"md": "```json\n{}\n```", "html": "<b></think>"})",
           R"({"a": "</tool_call> <|tool_call_end|> <｜tool▁call▁end｜> </｜DSML｜invoke>"})",
       }) {
    for (const auto& [format, block] : in_each_format("f", json)) {
      expect_parse(calls_in(format, kInside), "Hm.\n</think>\n\nI will look." + block,
                   {"Hm.", "I will look.", {{"f", json}, {"g", json}}});
    }
  }
}

TEST(Calls, NamesMayHoldAnyPunctuationThatToolsUse) {
  for (const std::string name : {"get-weather", "mcp__fs.read/v2", "ns:tool:2", "天气", "42"}) {
    for (const auto& [format, block] : in_each_format(name, "{}")) {
      expect_parse(calls_in(format), block, {.calls = {{name, "{}"}, {"g", "{}"}}});
    }
  }
}

TEST(Calls, ACutOffReplyKeepsItsEarlierCallsAndShowsNoMarkup) {
  for (const auto& [format, block] : in_each_format("get_weather", R"({"a": "xyz"})")) {
    expect_parse(calls_in(format), "Ok" + block.substr(0, block.rfind("yz")),
                 {"", "Ok", {{"get_weather", R"({"a": "xyz"})"}, {"g", R"({"a": "x)"}}, true});
    const char* words = format == "qwen25"        ? "Ok\n{\"name\": \"get_"
                        : format == "deepseekv32" ? "Ok\n\nget_"
                                                  : "Okget_";
    expect_parse(calls_in(format), "Ok" + block.substr(0, block.find("weath")), {.content = words});
  }
}

TEST(Calls, BrokenQuotesSpoilOnlyTheirOwnCall) {
  expect_parse(calls_in("deepseekv31"),
               deepseek_block(v31_call("f", R"({"a": "x})") + v31_call("g", R"({"b": "y"})")),
               {.calls = {{"f", R"({"a": "x})"}, {"g", R"({"b": "y"})"}}});
}

TEST(Calls, ArgumentsThatAreNoObjectArePassedOnInEveryFormat) {
  for (const std::string odd : {"[1, 2]", R"([{"a": 1}, {"b": 2}])", "null", "7", "city=Oslo",
                                R"({"a": 1}{"b": 2})", R"({"a": 1} or so)", "{'a': True}"}) {
    for (const auto& [format, block] : in_each_format("f", odd)) {
      expect_parse(calls_in(format), block, {.calls = {{"f", odd}, {"g", odd}}});
    }
  }
}

TEST(Calls, OtherWordsInACallAreContent) {
  const std::vector<ParsedReply::Call> call{{"f", R"({"a": 1})"}};
  const ReplyFormat qwen = calls_in("qwen25");
  expect_parse(qwen, R"(<tool_call>{"name": "f", "arguments": {"a": 1}, "id": 7} Done.)",
               {"", R"("id": 7 Done.)", call});
  expect_parse(qwen,
               R"(<tool_call>{"name": "f", "why": {"b": 2}, "arguments": {"a": 1}}</tool_call>)",
               {"", R"("why": {"b": 2})", call});
  expect_parse(qwen, R"(<tool_call>{"name": "f", "a": 1}</tool_call>)", {"", "", call});
  expect_parse(qwen, R"(<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call>)",
               {"", "", call});
  expect_parse(calls_in("deepseekv3"),
               "<｜tool▁call▁begin｜>So function<｜tool▁sep｜>f\n```json\n{\"a\": 1}\n``` Done.",
               {"", "SoDone.", call});
  expect_parse(
      calls_in("deepseekv32"),
      dsml_block(dsml_call("f", "See " + dsml_parameter("a", false, "1") + "<｜DSML｜note>")),
      {"", "See<｜DSML｜note>", call});
}

TEST(Dsml, AValueThatIsCutOffIsKept) {
  const std::string block = dsml_block(dsml_call("f", dsml_parameter("list", false, "[1, 22]")));
  expect_parse(calls_in("deepseekv32"), block.substr(0, block.find("2]")),
               {"", "", {{"f", R"({"list": [1, 2)"}}, true});
  expect_parse(calls_in("deepseekv32"), block.substr(0, block.find("st\"")),
               {"", "", {{"f", R"({"li)"}}, true});
}

TEST(Calls, TextAroundCallsIsContent) {
  expect_parse(calls_in("qwen25"),
               "One\n" + qwen_call("f", "{}") + "\n" + qwen_call("g", "{}") + " two\n",
               {"", "One\n two\n", {{"f", "{}"}, {"g", "{}"}}});
  for (const std::string_view format : tool_format_names()) {
    const std::string text = "\n a < b, <tool_call> is a tag, {x} <| <｜ \n";
    expect_parse(calls_in(format), text, {.content = text});
  }
}

TEST(Calls, MissingArgumentsAreAnEmptyObject) {
  const ParsedReply expected{.calls = {{"f", "{}"}}};
  expect_parse(calls_in("deepseekv3"), deepseek_block(v3_call("f", "")), expected);
  expect_parse(calls_in("deepseekv31"), deepseek_block(v31_call("f", "")), expected);
  expect_parse(calls_in("kimi_k2"), kimi_block(kimi_call("functions.f:0", "")), expected);
  expect_parse(calls_in("qwen25"), R"(<tool_call>{"name": "f"}</tool_call>)", expected);
  expect_parse(calls_in("qwen25"), R"(<tool_call>{"name": "f"})", expected);
}

TEST(Dsml, CallsWithoutArgumentsAreKept) {
  expect_parse(calls_in("deepseekv32"),
               dsml_block(dsml_call("a", "") + dsml_call("b", dsml_parameter("n", false, "1")) +
                          "<｜DSML｜invoke name=\"c\"></｜DSML｜invoke>\n"),
               {.calls = {{"a", "{}"}, {"b", R"({"n": 1})"}, {"c", "{}"}}});
}

TEST(Dsml, StringsStayIntactAndOtherValuesAreJsonIfTheyParse) {
  const std::string body = dsml_parameter("code", true, "  if a < b:\n\t\"\\\x01é\"\n") + "\n" +
                           dsml_parameter("id", true, "007") +
                           dsml_parameter("list", false, " [1, {\"a\": true}]\n") +
                           dsml_parameter("word", false, "maybe");
  expect_parse(calls_in("deepseekv32"), "Ok." + dsml_block(dsml_call("f", body)),
               {"",
                "Ok.",
                {{"f", R"({"code": "  if a < b:\n\t\"\\\u0001é\"\n", "id": "007", )"
                       R"("list": [1, {"a": true}], "word": "maybe"})"}}});
}

TEST(Kimi, IdsMayBeSpacedShortenedOrOnlyANumber) {
  expect_parse(
      calls_in("kimi_k2"),
      kimi_block("\n" + kimi_call(" functions.f:0 ", " {} ") + "\n" + kimi_call("g:1", "{}") +
                 kimi_call("2", R"({"path": "a"})") + kimi_call("3", R"({"text": "b"})") +
                 kimi_call("4", R"({"odd": 1})")),
      {"",
       R"(4 {"odd": 1})",
       {{"f", "{}"}, {"g", "{}"}, {"read", R"({"path": "a"})"}, {"write", R"({"text": "b"})"}}});
}

TEST(Kimi, CallsEndTheReasoning) {
  ReplyFormat format = calls_in("kimi_k2", kInside);
  format.also_ends_reasoning = find_reasoning_format("kimi_k2")->also_end;
  expect_parse(format, "<think>Hm." + kimi_block(kimi_call("functions.f:0", "{}")),
               {"Hm.", "", {{"f", "{}"}}});
}

TEST(Qwen, TheEnvelopeMayBeInAnyOrderOrBroken) {
  const ReplyFormat format = calls_in("qwen25");
  const ParsedReply expected{.calls = {{"f", R"({"a": 1})"}}};
  expect_parse(format, R"(<tool_call>{"arguments":{"a": 1},"name":"f"}</tool_call>)", expected);
  expect_parse(format, qwen_call("f", R"("{\"a\": 1}")"), expected);
  expect_parse(format, "<tool_call>\n{name: f}\n</tool_call>", {.content = "{name: f}"});
}

TEST(Reasoning, IsSplitOffTheFrontOnly) {
  for (const ReasoningStart start : {kInside, kTagged}) {
    expect_parse({start}, "\n<think>\n a\n\nb\n</think>\n\n  c <think>d</think>\n",
                 {" a\n\nb", "  c <think>d</think>\n"});
    expect_parse({start}, "<think>\n\n</think>\n\nc", {"", "c"});
    expect_parse({start}, "<think>a </thi", {"a </thi", ""});
  }
  expect_parse({kInside}, "a</think>b", {"a", "b"});
  expect_parse({kInside}, "<b", {"<b", ""});
  expect_parse({kTagged}, " a <think>b</think>", {"", " a <think>b</think>"});
  expect_parse({kTagged}, "\n<thin", {"", "\n<thin"});
  expect_parse({kNever}, "<think>a</think> ", {"", "<think>a</think> "});
}

TEST(Reasoning, CallsInsideItAreOnlyThoughts) {
  const std::string thought = "Say " + qwen_call("f", "{}");
  expect_parse(calls_in("qwen25", kInside), thought + "</think>No.", {thought, "No."});
}

TEST(Streaming, ArgumentsArriveBeforeTheirCallEnds) {
  for (const auto& [format, block] : in_each_format("f", R"({"a": "xyz"})")) {
    ReplyParser parser(calls_in(format));
    parser.push(block.substr(0, block.find("yz")));
    ASSERT_EQ(parser.calls().size(), 1) << format;
    EXPECT_EQ(parser.calls()[0].arguments, R"({"a": "x)");
  }
}

using Arguments = std::vector<std::pair<std::string, std::string>>;

// One call in each format whose tags give no type, as the models' chat templates write it.
std::vector<std::pair<std::string, std::string>> in_untyped_formats(const std::string& name,
                                                                    const Arguments& arguments) {
  const auto each = [&](const char* form) {
    std::string text;
    for (const auto& [key, value] : arguments) text += fmt::format(fmt::runtime(form), key, value);
    return text;
  };
  return {
      {"glm45", "\n<tool_call>" + name + "\n" +
                    each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n") + "</tool_call>"},
      {"glm47", "<tool_call>" + name + each("<arg_key>{}</arg_key><arg_value>{}</arg_value>") +
                    "</tool_call>"},
      {"minimax-m2", "\n<minimax:tool_call>\n<invoke name=\"" + name + "\">\n" +
                         each("<parameter name=\"{}\">{}</parameter>\n") +
                         "</invoke>\n</minimax:tool_call>"},
      {"qwen3_coder", "\n<tool_call>\n<function=" + name + ">\n" +
                          each("<parameter={}>\n{}\n</parameter>\n") +
                          "</function>\n</tool_call>"}};
}

TEST(Tagged, AStringArrivesExactly) {
  for (const std::string text :
       {"", "\n", "007", "1.0", "true", "null", "None", R"({"a": 1})", R"("quoted")", " a\\n\t",
        "\n\n  if (a < b && c > \"d\") {\r\n\n", "#include <functional>\n&lt; 北京", "<", "</",
        "<parameter>x</parameter>\n<parameter>y</parameter>\n</z>", "a\n<parameter=b>\nc",
        "f(\n</function>\n</invoke> or </tool_call> <tool_call> <arg_key> </think>"}) {
    const std::string json =
        fmt::format(R"({{"text": {}, "count": 1}})", nlohmann::json(text).dump());
    for (const auto& [format, call] : in_untyped_formats("set", {{"text", text}, {"count", "1"}})) {
      expect_parse(calls_in(format), fmt::format("Ok.{}{}", call, call),
                   {"", "Ok.", {{"set", json}, {"set", json}}});
    }
  }
}

TEST(Tagged, TheSchemaGivesAValueItsType) {
  for (const auto& [key, text, json] : std::vector<std::array<std::string, 3>>{
           {"count", " 12345678901234567890123\n", "12345678901234567890123"},
           {"count", "many", R"("many")"},
           {"on", "True", "true"},
           {"list", R"([1, {"a": "<b>"}])", R"([1, {"a": "<b>"}])"},
           {"note", "null", "null"},
           {"note", "nullable", R"("nullable")"},
           {"note", "null ", R"("null ")"},
           {"note", "7", R"("7")"},
           {"note", "", R"("")"},
           {"id", "-7", "-7"},
           {"id", "007", R"("007")"},
           {"id", "1.10", R"("1.10")"},
           {"level", "None", R"("None")"},
           {"any", "[1]", "[1]"},
           {"any", "[a]", R"("[a]")"},
           {"unlisted", "2.5", "2.5"},
           {"unlisted", R"("a")", R"("\"a\"")"}}) {
    for (const auto& [format, call] : in_untyped_formats("set", {{key, text}})) {
      expect_parse(calls_in(format), call,
                   {.calls = {{"set", fmt::format(R"({{"{}": {}}})", key, json)}}});
    }
  }
  for (const auto& [format, call] : in_untyped_formats("set", {{"note", "None"}})) {
    const char* json = format == "qwen3_coder" ? R"({"note": null})" : R"({"note": "None"})";
    expect_parse(calls_in(format), call, {.calls = {{"set", json}}});
  }
}

TEST(Tagged, AStringStreamsEvenIfItCouldBeNull) {
  for (const std::string key : {"text", "note", "id", "any"}) {
    for (const auto& [format, call] : in_untyped_formats("set", {{key, "now xyz"}})) {
      ReplyParser parser(calls_in(format));
      parser.push(call.substr(0, call.find("yz")));
      ASSERT_EQ(parser.calls().size(), 1) << format;
      EXPECT_EQ(parser.calls()[0].arguments, "{\"" + key + "\": \"now x");
    }
  }
}

TEST(Tagged, AnyToolMayBeCalledWithNoArguments) {
  for (const std::string name : {"read", "mcp__fs.read/v2", "天气", "42"}) {
    for (const auto& [format, call] : in_untyped_formats(name, {})) {
      expect_parse(calls_in(format), call, {.calls = {{name, "{}"}}});
    }
  }
}

TEST(Tagged, AReplyThatIsCutOffAnywhereShowsNoMarkup) {
  for (const auto& [format, call] : in_untyped_formats("set", {{"text", "a"}, {"count", "1"}})) {
    for (size_t size = call.find('>') + 1; size < call.size(); ++size) {
      const ParsedReply reply = parse_in_pieces(calls_in(format), call.substr(0, size));
      EXPECT_TRUE(std::string_view("set").starts_with(reply.content)) << call.substr(0, size);
    }
  }
}

TEST(Tagged, MarkersInProseAreContent) {
  for (const std::string_view format : {"glm47", "minimax-m2", "qwen3_coder"}) {
    for (const std::string text :
         {"Write <tool_call> and </tool_call>, or <tool_call>...</tool_call>.",
          "Use <tool_call> here",
          "<function=NAME></function> <invoke name=\"NAME\"></invoke> <minimax:tool_call> is a tag",
          "<tool_call>\n{\"name\": \"read\"}\n</tool_call>"}) {
      expect_parse(calls_in(format), text, {.content = text});
    }
  }
}

TEST(Tagged, AForgottenTagLosesNoCall) {
  const ParsedReply::Call call{"write", R"({"path": "a", "text": "b"})"};
  for (const std::string text :
       {"<function=write>\n<parameter=path>\na\n</parameter>\n<parameter=text>\nb\n</parameter>\n</"
        "function>\n</tool_call>",
        "<tool_call>\n<function=write>\n<parameter=path>\na\n<parameter=text>\nb\n</function>\n</"
        "tool_call>",
        "<tool_call><function=write><parameter=path>a</parameter><parameter=text>b</parameter></"
        "tool_call>"}) {
    expect_parse(calls_in("qwen3_coder"), text, {.calls = {call}});
  }
  const std::string glm =
      "<tool_call>write<arg_key> path "
      "</arg_key><arg_value>a</arg_value><arg_key>text</arg_key><arg_value>b</tool_call>";
  expect_parse(calls_in("glm47"), glm + glm, {.calls = {call, call}});
}

std::string xtml(const std::string& name, const std::string& attributes,
                 const std::string& inside) {
  return fmt::format("<|open|>{0}{1}<|sep|>{2}<|close|>{0}<|sep|>", name, attributes, inside);
}

std::string k3_argument(const std::string& key, const std::string& type, const std::string& value) {
  return xtml("argument", fmt::format(R"( key="{}" type="{}")", key, type), value);
}

std::string k3_call(const std::string& name, const std::string& body) {
  return xtml("call", fmt::format(R"( tool="{}" index="1")", name), body);
}

// After a prompt that opens the reasoning.
std::string k3_reply(const std::string& content, const std::string& calls) {
  return "Hm.<|close|>think<|sep|>" + xtml("response", "", content) +
         (calls.empty() ? "" : xtml("tools", "", calls)) + "<|close|>message<|sep|>";
}

TEST(KimiK3, TheTagsOfEveryChannelGoAndThoseInAValueStay) {
  const std::string markup = "<|close|>response<|sep|><|close|>message<|sep|> <|open|>call";
  const std::string arguments = k3_argument("text", "string", markup) +
                                k3_argument("&quot;a&amp;quot;", "string", "7") +
                                k3_argument("list", "array", "[1, null]");
  expect_parse(calls_in("kimi_k3", kInside),
               k3_reply("Ok.", k3_call("set", arguments) + k3_call("g", "") +
                                   k3_call("g", xtml("json", R"( type="object")", "{broken"))),
               {"Hm.",
                "Ok.",
                {{"set", R"({"text": ")" + markup + R"(", "\"a&quot;": "7", "list": [1, null]})"},
                 {"g", "{}"},
                 {"g", "{broken"}}});
  expect_parse({.reasoning = kInside, .tags = &kXtmlTags}, k3_reply("a <| b", ""),
               {"Hm.", "a <| b"});
  expect_parse({.tags = &kXtmlTags}, "Ok.<|close|>response<|sep|><|close|>message<|sep|>",
               {"", "Ok."});
}

TEST(KimiK3, AChannelOrAValueThatIsLeftOpenEndsWithWhatHoldsIt) {
  ReplyFormat format = calls_in("kimi_k3", kInside);
  format.also_ends_reasoning = find_reasoning_format("kimi_k3")->also_end;
  expect_parse(format, "Hm." + xtml("response", "", "Ok."), {"Hm.", "Ok."});
  expect_parse(format,
               "Hm." +
                   xtml("tools", "", k3_call("read", R"(<|open|>argument key="path"<|sep|>7)")) +
                   "<|close|>message<|sep|>",
               {"Hm.", "", {{"read", R"({"path": "7"})"}}});
}

TEST(KimiK3, AReplyThatIsCutAfterAnyTokenShowsNoMarkup) {
  const std::string text = k3_reply("Ok.", k3_call("Z", k3_argument("Z", "string", "ZZ")));
  for (size_t end = 0; end <= text.size(); ++end) {
    const std::string cut = text.substr(0, end);
    if (std::ranges::count(cut, '<') > std::ranges::count(cut, '>')) continue;
    const ParsedReply reply = parse_in_pieces(calls_in("kimi_k3", kInside), cut);
    EXPECT_TRUE(std::string_view("Hm.").starts_with(reply.reasoning)) << cut;
    EXPECT_TRUE(std::string_view("Ok.Z").starts_with(reply.content)) << cut;
    for (const auto& [name, arguments] : reply.calls)
      EXPECT_TRUE(std::string_view(R"({"Z": "ZZ"})").starts_with(arguments)) << cut;
  }
}

// No format's markup has a Z, so each stands for a byte of the model's own.
int64_t count_own_bytes(const ParsedReply& reply) {
  std::string all = reply.reasoning + reply.content;
  for (const auto& [name, arguments] : reply.calls) all += name + arguments;
  return std::ranges::count(all, 'Z');
}

TEST(Streaming, AnyJumbleOfMarkupLosesNothingAndParsesAlikeWhereverItIsCut) {
  uint64_t draws = 0;
  const auto below = [&](size_t bound) { return mix_bits(draws++) % bound; };
  std::set<std::string> tried;  // Several names may stand for one format.
  for (const std::string_view name : tool_format_names()) {
    if (!tried.insert(find_tool_format(name)->markup()).second) continue;
    const ToolFormat& format = *find_tool_format(name);
    const std::string call =
        fmt::format("{}{}read{}", format.call_begin, format.before_name, format.after_name) + "{";
    const std::string head = call.substr(0, call.size() - 1);
    const ArgumentTags& tags =
        *(format.tags != nullptr ? format : *find_tool_format("deepseekv32")).tags;
    const std::string key = fmt::format("{}{}Z{}", tags.begin, tags.before_key, tags.after_key);
    const std::string parameter =
        fmt::format("{}{}{}1{}", key, tags.json_type, tags.value_begin, tags.end);
    const std::string string_start = fmt::format("{}{}{}", key, tags.string_type, tags.value_begin);
    const std::vector<std::string_view> pieces{call,
                                               head,
                                               "Z",
                                               "Z",
                                               "Z",
                                               ",",
                                               "[",
                                               ">",
                                               R"("Z": )",
                                               format.before_name,
                                               format.block_begin,
                                               format.block_end,
                                               format.call_begin,
                                               format.call_end,
                                               format.after_name,
                                               format.after_arguments,
                                               parameter,
                                               string_start,
                                               tags.begin,
                                               tags.after_key,
                                               tags.value_begin,
                                               tags.end,
                                               format.reply_tags->think_begin,
                                               format.reply_tags->think_end,
                                               format.reply_tags->content_end,
                                               format.reply_tags->end,
                                               "{",
                                               "}",
                                               "\"",
                                               "\\",
                                               R"({"path": ")",
                                               "\"}",
                                               " ",
                                               "\n",
                                               "<",
                                               "é",
                                               "7"};
    size_t calls = 0;
    for (int round = 0; round < 600; ++round) {
      std::string text;
      for (size_t count = below(14); count > 0; --count) text += pieces[below(pieces.size())];
      const ReplyFormat reply = calls_in(name, static_cast<ReasoningStart>(below(3)));
      const ParsedReply whole = parse_in_pieces(reply, text);
      calls += whole.calls.size();
      ASSERT_EQ(count_own_bytes(whole), std::ranges::count(text, 'Z')) << text;
      ASSERT_NO_FATAL_FAILURE(expect_parse(reply, text, whole));
    }
    EXPECT_GT(calls, 10) << name;
  }
}

}  // namespace
}  // namespace shoal
