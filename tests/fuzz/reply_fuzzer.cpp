// The first line names the format of calls. The next two bytes choose the reasoning and the cuts,
// and the rest is a model's reply. Bytes below 9, and from 14 to 18, stand for the format's fixed
// strings, which random changes would rarely spell.

#include <array>

#include "fuzz/harness.h"
#include "text/output/parsed_reply.h"

namespace shoal::fuzz {

void try_input(std::string_view input) {
  const std::string_view name = input.substr(0, input.find('\n'));
  if (find_tool_format(name) == nullptr || input.size() < name.size() + 3) {
    throw invalid("names no format");
  }
  const ToolFormat& calls = *find_tool_format(name);
  input.remove_prefix(name.size() + 1);
  const auto choice = static_cast<uint8_t>(input[0]);
  ReplyFormat format{static_cast<ReasoningStart>(choice % 3), choice > 127 ? calls.block_begin : "",
                     &calls};
  format.tags = calls.reply_tags;
  format.tools = std::make_shared<std::vector<ToolSignature>>(std::vector<ToolSignature>{
      {"f", {{"a", {grammar::kString}}}},
      {"g", {{"a", {grammar::kString | grammar::kNull}}, {"b", {grammar::kNumber}}}}});

  const ArgumentTags tags = calls.tags != nullptr ? *calls.tags : ArgumentTags();
  const auto fixed = std::to_array<std::string_view>(
      {format.tags->think_begin, format.tags->think_end, calls.block_begin, calls.call_begin,
       calls.before_name, calls.after_name, calls.call_end, calls.after_arguments, calls.block_end,
       "\t", "\n", "\v", "\f", "\r", tags.begin, tags.before_key, tags.after_key, tags.value_begin,
       tags.end});
  std::string text;
  for (const char& c : input.substr(2)) {
    const auto byte = static_cast<uint8_t>(c);
    text += byte < fixed.size() ? fixed[byte] : std::string_view(&c, 1);
  }
  std::vector<size_t> cuts;
  const size_t stride = 1 + static_cast<uint8_t>(input[1]) % 16;
  for (size_t cut = stride; cut < text.size(); cut += stride) cuts.push_back(cut);

  const ParsedReply whole = parse_in_pieces(format, text);
  SHOAL_CHECK(parse_in_pieces(format, text, cuts) == whole);
  for (const ParsedReply::Call& call : whole.calls) SHOAL_CHECK(!call.first.empty());
}

}  // namespace shoal::fuzz
