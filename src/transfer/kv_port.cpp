#include "transfer/kv_port.h"

#include <poll.h>
#include <ucp/api/ucp.h>

#include <list>
#include <map>
#include <thread>

#include "base/channel.h"
#include "base/files.h"
#include "transfer/cursor.h"

namespace shoal::transfer {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int64_t kGetsInFlight = 64;  // Of one pull.
constexpr auto kSpinTime = 200us;

void check(ucs_status_t status, const char* doing) {
  if (status == UCS_OK) return;
  throw failure(
      fmt::format("UCX failed while {} for KV transfer: {}", doing, ucs_status_string(status)),
      "check --disaggregation-ib-device, UCX_TLS and `ulimit -l`");
}

// A UCX worker. Processes on its machine all write to one queue in shared memory, and one that is
// killed in mid-write blocks it for good.
struct Inbox {
  explicit Inbox(ucp_context_h context) {
    const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    check(ucp_worker_create(context, &params, &worker), "opening its ports");
    check(ucp_worker_get_efd(worker, &events), "asking for events");
  }

  ucp_worker_h worker = nullptr;
  int events = -1;
};

// A rank of another server.
struct Source {
  Source() = default;
  Source(const Source&) = delete;
  ~Source() {
    for (const auto& [bytes, key] : keys) ucp_rkey_destroy(key);
  }

  void note(ucs_status_t status) {
    if (status != UCS_OK && problem.empty()) problem = ucs_status_string(status);
  }

  std::shared_ptr<Inbox> inbox;
  ucp_ep_h endpoint = nullptr;
  std::map<std::string, ucp_rkey_h> keys;
  int64_t gets = 0;
  Clock::time_point heard;
  std::string problem;
};

struct Job;

// What a finished get is booked to.
struct Account {
  Job* job = nullptr;
  std::shared_ptr<Source> source;
};

struct Job {
  Pull pull;
  KvPort::Done done;
  std::vector<Account> accounts;  // One for each of the pull's workers.
  Cursor cursor;
  int64_t gets = 0;

  std::string problem() const {
    for (const Account& account : accounts) {
      if (!account.source->problem.empty()) return account.source->problem;
    }
    return {};
  }
};

void get_ended(void* request, ucs_status_t status, void* user_data) {
  const Account& account = *static_cast<Account*>(user_data);
  --account.job->gets;
  --account.source->gets;
  account.source->heard = Clock::now();
  account.source->note(status);
  ucp_request_free(request);
}

}  // namespace

// UCX's context and first worker last until the process ends, since taking them down can hang once
// a peer has gone. A source on this machine has an inbox to itself, which goes when it does.
class KvPort::Worker {
 public:
  Worker(const PortOptions& options, std::vector<Pool> pools)
      : longest_silence_(options.longest_silence) {
    ucp_config_t* config = nullptr;
    check(ucp_config_read(nullptr, nullptr, &config), "reading its settings");
    check(ucp_config_modify(config, "NET_DEVICES", options.devices.c_str()), "choosing devices");
    // Without this, shared memory is passed over by endpoints that must notice a dead peer.
    check(ucp_config_modify(config, "MM_ERROR_HANDLING", "y"), "allowing shared memory");
    const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                              .features = UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP};
    check(ucp_init(&params, config, &context_), "opening its transports");
    ucp_config_release(config);
    worker_ = inboxes_.emplace_back(std::make_shared<Inbox>(context_))->worker;

    ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    check(ucp_worker_query(worker_, &attributes), "giving its address");
    exposure.worker = machine_;
    exposure.worker.append(reinterpret_cast<const char*>(attributes.address),
                           attributes.address_length);
    ucp_worker_release_address(worker_, attributes.address);
    exposure.pools = std::move(pools);
    for (Pool& pool : exposure.pools) expose(pool);
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }

  ~Worker() {
    thread_.request_stop();
    ucp_worker_signal(worker_);
  }

  void pull(Pull pull, Done done) {
    arrivals_.push({std::move(pull), std::move(done)});
    ucp_worker_signal(worker_);
  }

  Exposure exposure;

 private:
  void expose(Pool& pool) {
    const ucp_mem_map_params_t params{
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = std::bit_cast<void*>(pool.address),
        .length = static_cast<size_t>(pool.bytes())};
    check(ucp_mem_map(context_, &params, &memory_.emplace_back()), "registering the cache");
    void* key = nullptr;
    size_t size = 0;
    check(ucp_rkey_pack(context_, memory_.back(), &key, &size), "making the cache's key");
    pool.key.assign(static_cast<const char*>(key), size);
    ucp_rkey_buffer_release(key);
  }

  void run(const std::stop_token& stop) {
    for (Clock::time_point busy_at = Clock::now(); !stop.stop_requested();) {
      bool busy = false;
      for (const auto& inbox : inboxes_) busy |= ucp_worker_progress(inbox->worker) > 0;
      while (std::optional<Job> job = arrivals_.try_pop())
        begin(jobs_.emplace_back(std::move(*job)));
      for (Job& job : jobs_) busy |= issue(job);
      hang_up_on_failures();
      jobs_.remove_if([&](const Job& job) {
        const bool ended = job.gets == 0 && (job.cursor.done(job.pull) || !job.problem().empty());
        if (ended) job.done(job.problem());
        return ended;
      });
      inboxes_.remove_if([&](const std::shared_ptr<Inbox>& inbox) {
        const bool unused = inbox.use_count() == 1 && inbox->worker != worker_;
        if (unused) ucp_worker_destroy(inbox->worker);
        return unused;
      });

      if (busy) busy_at = Clock::now();
      if (Clock::now() - busy_at < kSpinTime) {
        if (!busy) std::this_thread::yield();
      } else {
        await_events();
      }
    }
  }

  void await_events() {
    std::vector<pollfd> watched;
    for (const auto& inbox : inboxes_) {
      if (ucp_worker_arm(inbox->worker) != UCS_OK) return;
      watched.push_back({.fd = inbox->events, .events = POLLIN});
    }
    poll(watched.data(), watched.size(), jobs_.empty() ? 100 : 1);
  }

  void begin(Job& job) {
    for (const std::string& address : job.pull.workers) {
      std::shared_ptr<Source>& source = sources_[address];
      if (!source) source = connect(address);
      job.accounts.push_back({&job, source});
    }
    for (const Read& read : job.pull.reads) {
      Source& source = *job.accounts[read.source].source;
      if (!source.problem.empty() || source.keys.contains(read.from.key)) continue;
      ucp_rkey_h key = nullptr;
      source.note(ucp_ep_rkey_unpack(source.endpoint, read.from.key.data(), &key));
      if (source.problem.empty()) source.keys[read.from.key] = key;
    }
  }

  std::shared_ptr<Source> connect(const std::string& name) {
    auto source = std::make_shared<Source>();
    try {
      source->inbox = name.starts_with(machine_)
                          ? inboxes_.emplace_back(std::make_shared<Inbox>(context_))
                          : inboxes_.front();
    } catch (const Error& error) {
      source->problem = error.what();
      return source;
    }
    const char* address = name.data() + std::min(name.size(), machine_.size());
    const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                               UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                               UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                 .address = reinterpret_cast<const ucp_address_t*>(address),
                                 .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                 .err_handler = {[](void* failed, ucp_ep_h, ucs_status_t status) {
                                                   static_cast<Source*>(failed)->note(status);
                                                 },
                                                 source.get()}};
    ucp_ep_h endpoint = nullptr;
    source->note(ucp_ep_create(source->inbox->worker, &params, &endpoint));
    if (source->problem.empty()) source->endpoint = endpoint;
    return source;
  }

  bool issue(Job& job) {
    int64_t issued = 0;
    for (; issued < kGetsInFlight && job.gets < kGetsInFlight && !job.cursor.done(job.pull) &&
           job.problem().empty();
         ++issued) {
      const Get get = job.cursor.next(job.pull, exposure.pools);
      Account& account = job.accounts[get.read->source];
      Source& source = *account.source;
      ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_MEMH,
                                 .user_data = &account,
                                 .memh = memory_[get.read->into]};
      params.cb.send = get_ended;
      ucs_status_ptr_t request =
          ucp_get_nbx(source.endpoint, std::bit_cast<void*>(get.into), get.bytes, get.from,
                      source.keys.at(get.read->from.key), &params);
      if (!UCS_PTR_IS_PTR(request)) {
        source.note(UCS_PTR_STATUS(request));
        continue;
      }
      ++job.gets;
      if (source.gets++ == 0) source.heard = Clock::now();
    }
    return issued > 0;
  }

  // Closing by force ends the gets that are still out, each through its callback.
  void hang_up_on_failures() {
    std::erase_if(sources_, [&](const auto& entry) {
      Source& source = *entry.second;
      if (source.problem.empty() && source.gets > 0 &&
          Clock::now() - source.heard > longest_silence_) {
        source.problem = fmt::format("nothing came for {:g} s", longest_silence_.count());
      }
      if (source.problem.empty()) return false;
      if (source.endpoint == nullptr) return true;
      const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
      ucs_status_ptr_t closing = ucp_ep_close_nbx(source.endpoint, &force);
      if (UCS_PTR_IS_PTR(closing)) ucp_request_free(closing);
      return true;
    });
  }

  const cluster::Seconds longest_silence_;
  const std::string machine_ = read_file("/proc/sys/kernel/random/boot_id");
  ucp_context_h context_ = nullptr;
  std::list<std::shared_ptr<Inbox>> inboxes_;
  ucp_worker_h worker_ = nullptr;  // The first inbox's, through which others read.
  std::vector<ucp_mem_h> memory_;  // One for each pool.
  Channel<Job> arrivals_;
  std::list<Job> jobs_;
  std::map<std::string, std::shared_ptr<Source>> sources_;  // By address.
  std::jthread thread_;
};

KvPort::KvPort(const PortOptions& options, std::vector<Pool> pools)
    : worker_(std::make_unique<Worker>(options, std::move(pools))) {}

KvPort::~KvPort() = default;

const Exposure& KvPort::exposure() const { return worker_->exposure; }

void KvPort::pull(Pull pull, Done done) { worker_->pull(std::move(pull), std::move(done)); }

}  // namespace shoal::transfer
