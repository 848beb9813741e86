#pragma once

#include "flags/flag_table.h"

namespace shoal {

// The parsers that SGLang has and Shoal lacks.
inline constexpr std::string_view kOtherToolParsers =
    "apertus2509 beam cohere_command4 dots ergo ernie55 gemma4 gigachat3 gigachat35 "
    "gigachat4 gpt-oss granite_toolcall_parser hunyuan inkling inkling2 interns1 iquest_q1 "
    "k2_horizon lfm2 ling3 llama3 mimo minicpm5 minimax-m3 mistral muse poolside_v1 "
    "pythonic qwen4 response_template spark25 step3 trinity xing4_0 zyphra_xml";
inline constexpr std::string_view kOtherReasoningParsers =
    "apertus2509 beam cohere_command4 ergo ernie55 flint gemma4 gigachat4 gpt-oss "
    "granite_thinking_parser hunyuan inkling iquest_q1 k2_horizon kimi ling3 minimax-m3 "
    "mistral muse nemotron_3 poolside_v1 qwen4 response_template step5 xing4_0";

// The flags of SGLang's server, from v0.4.4 to v1.0.1, that have no effect here or are refused.
void declare_sglang_flags(FlagTable& flags);

}  // namespace shoal
