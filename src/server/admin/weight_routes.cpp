// The routes that update the weights, load adapters, pause generation and release memory.

#include <fmt/ranges.h>

#include <algorithm>
#include <future>

#include "server/admin/admin_routes.h"
#include "server/dialects/common/request_fields.h"
#include "server/service/adapter_list.h"
#include "server/service/weight_control.h"

namespace shoal::api {
namespace {

constexpr size_t kLongestPathBytes = 4096;

// The work is done even if the client hangs up.
class ControlReply final : public http::Reply {
 public:
  using Work = std::function<http::Piece(WeightControl&)>;

  ControlReply(const Service& service, Work work, http::Wake wake) {
    WeightControl& control = *service.options.weights;
    const auto promise = std::make_shared<std::promise<http::Piece>>();
    piece_ = promise->get_future();
    control.post([&control, promise, work = std::move(work), wake = std::move(wake)] {
      try {
        promise->set_value(work(control));
      } catch (const Error& error) {
        promise->set_value(error_piece(error));
      } catch (const std::exception& error) {
        promise->set_value(error_piece(failure(fmt::format("internal error: {}", error.what()))));
      }
      wake();
    });
  }

  std::optional<http::Piece> next() override {
    if (piece_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return std::nullopt;
    return piece_.get();
  }

 private:
  std::future<http::Piece> piece_;
};

// Every one of SGLang's requests may have the last two, and the first steers only PyTorch.
void refuse_other_fields(const Field& body, std::vector<std::string_view> known) {
  const std::string listed = known.empty() ? "none" : fmt::to_string(fmt::join(known, ", "));
  known.insert(known.end(), {"torch_empty_cache", "rid", "http_worker_ipc"});
  for (const std::string& key : body.keys()) {
    if (body[key] && std::ranges::count(known, key) == 0)
      throw body[key].error("is not a field of this route, which takes " + listed);
  }
}

http::Piece update_reply(bool success, const std::string& message, int64_t held) {
  http::Piece piece =
      json_piece({{"success", success}, {"message", message}, {"num_paused_requests", held}},
                 success ? 200 : 400);
  if (!success) piece.problem = message;
  return piece;
}

std::string read_path(const Field& field, const char* kinds) {
  std::string path = field.text();
  if (path.empty() || path.size() > kLongestPathBytes || path.find('\0') != std::string::npos)
    throw field.must_be(kinds);
  return path;
}

// No graph is ever captured again, and the reply always waits for the load.
WeightUpdate read_update(const Field& body) {
  refuse_other_fields(
      body, {"model_path", "load_format", "abort_all_requests", "weight_version", "keep_pause",
             "flush_cache", "is_async", "recapture_cuda_graph", "token_step"});
  if (!body["flush_cache"].flag(true))
    throw body["flush_cache"].error("must be true, since the caches hold the old weights' results");
  WeightUpdate update{
      .path = read_path(body["model_path"], "a folder, a GGUF file or a Hugging Face id"),
      .aborts_requests = body["abort_all_requests"].flag(false),
      .keeps_pause = body["keep_pause"].flag(false)};
  if (body["weight_version"]) update.version = read_label(body["weight_version"], "");
  if (const Field format = body["load_format"]) {
    update.load_format = format.text();
    constexpr std::array kFormats{"auto", "safetensors", "gguf"};
    if (std::ranges::count(kFormats, *update.load_format) == 0)
      throw format.must_be("auto, safetensors or gguf");
  }
  return update;
}

// A graph holds no memory of its own here, so its tag asks for nothing.
MemoryTags read_tags(const Field& body) {
  refuse_other_fields(body, {"tags"});
  const std::vector<Field> items = body["tags"].items(16);
  MemoryTags tags{items.empty(), items.empty()};
  for (const Field& item : items) {
    const std::string tag = item.text();
    if (tag != "weights" && tag != "kv_cache" && tag != "cuda_graph")
      throw item.must_be("weights, kv_cache or cuda_graph");
    tags.weights |= tag == "weights";
    tags.caches |= tag == "kv_cache";
  }
  return tags;
}

ReplyPtr reply_after(const Service& service, std::function<void(WeightControl&)> work, Json answer,
                     http::Wake wake) {
  return std::make_unique<ControlReply>(
      service,
      [work = std::move(work), answer = std::move(answer)](WeightControl& control) {
        work(control);
        return json_piece(answer);
      },
      std::move(wake));
}

http::Piece adapter_reply(const AdapterList* adapters, const std::string& problem) {
  Json loaded = Json::object();
  if (adapters != nullptr) {
    for (const auto& adapter : adapters->named()) loaded[adapter->name] = adapter->path;
  }
  http::Piece piece = json_piece(
      {{"success", problem.empty()}, {"error_message", problem}, {"loaded_adapters", loaded}},
      problem.empty() ? 200 : 400);
  piece.problem = problem;
  return piece;
}

using Change = std::function<void(WeightControl&)>;

ReplyPtr change_adapters(const Service& service, const std::function<Change()>& read,
                         http::Wake wake) {
  const AdapterList* adapters = service.options.adapters;
  try {
    if (adapters == nullptr)
      throw invalid("this server has no room for adapters", "start it with --enable-lora");
    const auto work = [adapters, change = read()](WeightControl& control) {
      try {
        change(control);
        return adapter_reply(adapters, "");
      } catch (const Error& error) {
        return adapter_reply(adapters, error.one_line());
      }
    };
    return std::make_unique<ControlReply>(service, work, std::move(wake));
  } catch (const Error& error) {
    return std::make_unique<http::ReadyReply>(adapter_reply(adapters, error.one_line()));
  }
}

}  // namespace

// Every adapter stays on the device, so `pinned` asks for nothing.
ReplyPtr load_adapter(const Service& service, const Field& body, http::Wake wake) {
  const auto read = [&]() -> Change {
    refuse_other_fields(body, {"lora_name", "lora_path", "pinned", "lora_id"});
    return [name = body["lora_name"].text(),
            path = read_path(body["lora_path"], "a folder or a Hugging Face id")](
               WeightControl& control) { control.load_adapter(name, path); };
  };
  return change_adapters(service, read, std::move(wake));
}

ReplyPtr unload_adapter(const Service& service, const Field& body, http::Wake wake) {
  const auto read = [&]() -> Change {
    refuse_other_fields(body, {"lora_name", "lora_path", "pinned", "lora_id"});
    return
        [name = body["lora_name"].text()](WeightControl& control) { control.unload_adapter(name); };
  };
  return change_adapters(service, read, std::move(wake));
}

ReplyPtr update_weights(const Service& service, const Field& body, http::Wake wake) {
  try {
    const auto work = [update = read_update(body)](WeightControl& control) {
      try {
        return update_reply(true, "Succeeded to update model weights.", control.update(update));
      } catch (const Error& error) {
        return update_reply(false, error.one_line(), 0);
      }
    };
    return std::make_unique<ControlReply>(service, work, std::move(wake));
  } catch (const Error& error) {
    return std::make_unique<http::ReadyReply>(update_reply(false, error.one_line(), 0));
  }
}

ReplyPtr pause_generation(const Service& service, const Field& body, http::Wake wake) {
  refuse_other_fields(body, {"mode"});
  constexpr std::array<std::string_view, 3> kModes{"abort", "retract", "in_place"};
  const auto* named = std::ranges::find(kModes, body["mode"].text("abort"));
  if (named == kModes.end()) throw body["mode"].must_be("abort, retract or in_place");
  const auto mode = static_cast<PauseMode>(named - kModes.begin());
  return reply_after(
      service, [mode](WeightControl& control) { control.pause(mode); },
      {{"message", "Generation paused successfully."}, {"status", "ok"}}, std::move(wake));
}

ReplyPtr continue_generation(const Service& service, const Field& body, http::Wake wake) {
  refuse_other_fields(body, {});
  return reply_after(service, &WeightControl::go_on,
                     {{"message", "Generation continued successfully."}, {"status", "ok"}},
                     std::move(wake));
}

ReplyPtr release_memory(const Service& service, const Field& body, http::Wake wake) {
  return reply_after(
      service, [tags = read_tags(body)](WeightControl& control) { control.release(tags); }, nullptr,
      std::move(wake));
}

ReplyPtr resume_memory(const Service& service, const Field& body, http::Wake wake) {
  return reply_after(
      service, [tags = read_tags(body)](WeightControl& control) { control.resume(tags); }, nullptr,
      std::move(wake));
}

}  // namespace shoal::api
