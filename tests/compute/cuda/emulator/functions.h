#pragma once

// The stand-ins that the back end looks up by name. Each gives null for a function that it lacks.

#include <map>
#include <string_view>

namespace shoal::cuda {

void* driver_stand_in(std::string_view name);
void* virtual_memory_stand_in(std::string_view name);
void* nccl_stand_in(std::string_view name);
void* nvml_stand_in(std::string_view name);

using FunctionTable = std::map<std::string_view, void*>;

inline void* find_function(const FunctionTable& table, std::string_view name) {
  const auto found = table.find(name);
  return found != table.end() ? found->second : nullptr;
}

}  // namespace shoal::cuda

// A table's entry for `name`. The stand-in must have the type that the library's header declares.
#define STAND_IN(name, ...) \
  {#name, reinterpret_cast<void*>(static_cast<decltype(&(name))>(__VA_ARGS__))}
