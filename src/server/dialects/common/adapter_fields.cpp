#include "server/dialects/common/adapter_fields.h"

#include <fmt/ranges.h>

namespace shoal::api {
namespace {

// A model's own name may have a colon. An unknown label is taken for an adapter's name, since a
// reply would not show that the base model stood in for one.
std::optional<std::string> adapter_in(const std::string& label, const ServiceOptions& options,
                                      bool has_path) {
  if (label == options.model_name) return std::nullopt;
  if (label.starts_with(options.model_name + ":"))
    return label.substr(options.model_name.size() + 1);
  if (options.adapters->find(label)) return label;
  if (const size_t colon = label.find(':'); colon != std::string::npos)
    return label.substr(colon + 1);
  return has_path || label.empty() || label == "default" ? std::nullopt : std::optional(label);
}

AdapterList::Pointer look_up(const Service& service, const std::string& name, const Field& field) {
  const AdapterList* adapters = service.options.adapters;
  if (adapters == nullptr) throw field.error("needs a server with --enable-lora");
  if (AdapterList::Pointer adapter = adapters->find(name)) return adapter;
  std::vector<std::string> names;
  for (const auto& adapter : adapters->named()) names.push_back(adapter->name);
  throw field.error(
      fmt::format("names the adapter {:.200?}, which is not loaded; load it with "
                  "/load_lora_adapter, or use the base model {:?} or one of {:.1000}",
                  name, service.options.model_name, fmt::format("{}", names)));
}

}  // namespace

void read_adapters(const Service& service, const Field& body, std::vector<Prompt>& prompts) {
  const bool has_path = body["lora_path"].is_set();
  const Field model = body["model"];
  if (service.options.adapters != nullptr && model) {
    if (const auto name = adapter_in(model.text(), service.options, has_path)) {
      const AdapterList::Pointer adapter = look_up(service, *name, model);
      for (Prompt& prompt : prompts) prompt.adapter = adapter;
      return;
    }
  }
  if (!has_path) return;
  for (int64_t i = 0; i < std::ssize(prompts); ++i) {
    const Field name = of_prompt(body["lora_path"], i, prompts);
    if (name && !name.text().empty()) prompts[i].adapter = look_up(service, name.text(), name);
  }
}

}  // namespace shoal::api
