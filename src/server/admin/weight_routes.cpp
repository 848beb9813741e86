// The routes that update the weights, pause generation and release memory.

#include <algorithm>
#include <future>

#include "server/admin/admin_routes.h"
#include "server/dialects/common/request_fields.h"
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
  known.insert(known.end(), {"torch_empty_cache", "rid", "http_worker_ipc"});
  for (const std::string& key : body.keys()) {
    if (body[key] && std::ranges::count(known, key) == 0)
      throw body[key].error("is not a field of this route");
  }
}

http::Piece update_reply(bool success, const std::string& message, int64_t held) {
  http::Piece piece =
      json_piece({{"success", success}, {"message", message}, {"num_paused_requests", held}},
                 success ? 200 : 400);
  if (!success) piece.problem = message;
  return piece;
}

// No graph is ever captured again, and the reply always waits for the load.
WeightUpdate read_update(const Field& body) {
  refuse_other_fields(
      body, {"model_path", "load_format", "abort_all_requests", "weight_version", "keep_pause",
             "flush_cache", "is_async", "recapture_cuda_graph", "token_step"});
  if (!body["flush_cache"].flag(true))
    throw body["flush_cache"].error("must be true, since the caches hold the old weights' results");
  WeightUpdate update{.path = body["model_path"].text(),
                      .aborts_requests = body["abort_all_requests"].flag(false),
                      .keeps_pause = body["keep_pause"].flag(false)};
  if (update.path.empty() || update.path.size() > kLongestPathBytes ||
      update.path.find('\0') != std::string::npos) {
    throw body["model_path"].must_be("a folder, a GGUF file or a Hugging Face id");
  }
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

}  // namespace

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
