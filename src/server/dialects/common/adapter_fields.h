#pragma once

#include "server/dialects/common/request_fields.h"

namespace shoal::api {

// Gives each prompt the LoRA adapter that `model` names or, failing that, `lora_path`.
void read_adapters(const Service& service, const Field& body, std::vector<Prompt>& prompts);

}  // namespace shoal::api
