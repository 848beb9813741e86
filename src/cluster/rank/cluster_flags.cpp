#include "cluster/rank/cluster_flags.h"

#include "base/error.h"
#include "base/split.h"
#include "base/trim.h"

namespace shoal {
namespace {

void declare_node_variables(FlagTable& flags, SecretVariables& secret, NetworkVariables& network) {
  flags.section("Environment");
  flags
      .text(kSecretVariable, secret.value,
            "the secret that nodes, and prefill and decode servers, prove to each other")
      .by_default("derived from a key, or else read from shoal/dist-secret in XDG_CONFIG_HOME")
      .secret();
  flags.text("XDG_CONFIG_HOME", secret.config_home, "where the secret's file is kept")
      .by_default("~/.config");
  flags.text("HOME", secret.home, "the user's folder").unlisted();
  flags
      .text(kGlooInterfacesVariable, network.gloo_interfaces,
            "the network interfaces for traffic between nodes, by whole name")
      .by_default(kNcclInterfacesVariable);
  flags
      .text(kNcclInterfacesVariable, network.nccl_interfaces,
            "the network interfaces for traffic between nodes, in NCCL's syntax")
      .by_default("the one that reaches node 0");
  flags.text("UCX_TLS", network.ucx_transports,
             "the transports that UCX may use, for KV transfer and between CPU ranks");
  flags.text("UCX_NET_DEVICES", network.ucx_devices,
             "the devices that UCX may use, in place of those that Shoal picks");
}

}  // namespace

void declare_node_flags(FlagTable& flags, ClusterOptions& cluster, int64_t& nodes) {
  flags.section("Nodes", Sharing::kRanksAndNodes);
  flags
      .integer("nnodes=N", nodes, 1, kMaxRanks,
               "the number of nodes, each of which runs this command")
      .not_repeated();
  flags.integer("node-rank=N", cluster.node, 0, kMaxRanks - 1, "this node's number")
      .shared(Sharing::kRanks)
      .not_repeated();
  flags
      .text("dist-init-addr|nccl-init-addr=HOST:PORT", cluster.leader,
            "where node 0 listens for the other nodes")
      .shared(Sharing::kRanks)
      .not_repeated();
  flags.real("dist-timeout=SECONDS", cluster.silence_seconds, 0.1, 1e9,
             "exit if a rank or a node is silent for longer");
  flags.real("dist-arrival-timeout=SECONDS", cluster.arrival_seconds, 0.1, 1e9,
             "exit if a node has not joined by then; a longer --dist-timeout raises the default");
  declare_node_variables(flags, cluster.secret, cluster.network);
  flags.then([&] {
    if (cluster.node >= nodes) {
      throw invalid(fmt::format("--node-rank is {}, and --nnodes is {}", cluster.node, nodes),
                    fmt::format("give a whole number from 0 to {}", nodes - 1));
    }
    if (!flags.given(&cluster.arrival_seconds)) {
      cluster.arrival_seconds = std::max(cluster.arrival_seconds, cluster.silence_seconds);
    }
  });
}

void declare_serving_node_flags(FlagTable& flags, ClusterOptions& cluster,
                                const PlanOptions& plan) {
  flags.section("Nodes", Sharing::kRanksAndNodes);
  flags.choice("load-balance-method=NAME", cluster.balance,
               {"auto", "round_robin", "follow_bootstrap_room", "total_requests", "total_tokens",
                "shortest_queue", "minimum_tokens"},
               "how requests are spread over data-parallel groups; auto is round_robin, or "
               "follow_bootstrap_room on a prefill server");
  flags.sets("ranks-in-process", cluster.in_process,
             "run the ranks as threads on one device, to try a layout");
  flags.then([&] {
    if (cluster.in_process && plan.layout.nodes > 1) {
      throw invalid(fmt::format("--ranks-in-process cannot span {} nodes", plan.layout.nodes),
                    "drop --nnodes");
    }
    std::string& method = cluster.balance;
    if (method == "auto")
      method = plan.role == Role::kPrefill ? "follow_bootstrap_room" : "round_robin";
    if (method == "shortest_queue") method = "total_requests";
    if (method == "minimum_tokens") method = "total_tokens";
  });
}

void declare_transfer_flags(FlagTable& flags, TransferOptions& transfer, Role& role,
                            const ClusterOptions& cluster) {
  struct Asked {
    std::vector<std::string> networks;
    std::string library = "ucx";
    std::string cards;
    double heartbeat_seconds = 5;
    int64_t missed_heartbeats = 2;
  };
  auto& asked = flags.keep<Asked>();
  flags.section("Disaggregation", Sharing::kRanksAndNodes);
  flags.mapped("disaggregation-mode=ROLE", role,
               {{"null", Role::kWhole}, {"prefill", Role::kPrefill}, {"decode", Role::kDecode}},
               "run only prefill or only decode; null runs both");
  flags.integer("disaggregation-bootstrap-port=PORT", transfer.bootstrap_port, 0, UINT16_MAX,
                "where a prefill server listens for decode servers");
  flags
      .text("disaggregation-allowed-networks+CIDR", asked.networks,
            "the networks that a request's bootstrap_host may be in")
      .by_default("all but link-local ones");
  flags
      .choice("disaggregation-transfer-backend=NAME", asked.library,
              {"ucx", "mooncake", "mooncake_tcp", "nixl", "mori", "ascend"},
              "the library for KV transfer; UCX serves every name")
      .refusing("fake", "a decode server needs real KV");
  flags
      .text("disaggregation-ib-device=CARDS", asked.cards,
            "RDMA cards for KV transfer, such as mlx5_0,mlx5_1, shared out among this node's ranks")
      .by_default("all")
      .shared(Sharing::kRanks);

  flags.section("Environment");
  flags.real("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", transfer.bootstrap_seconds, 0.05, 1e9,
             "seconds for a request to reach both the prefill and the decode server");
  flags.real("SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL", asked.heartbeat_seconds, 0.05, 1e9,
             "seconds of the other server's silence that count as one missed heartbeat");
  flags.integer("SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE", asked.missed_heartbeats, 1,
                INT32_MAX, "missed heartbeats after which the other server counts as lost");
  flags.then([&] {
    if (asked.library != "ucx") {
      flags.note(
          fmt::format("--disaggregation-transfer-backend {} is served by UCX", asked.library));
    }
    transfer.allowed_networks = cluster::AllowedNetworks(asked.networks);
    transfer.silence_seconds =
        std::min(asked.heartbeat_seconds * static_cast<double>(asked.missed_heartbeats),
                 cluster.silence_seconds);
    for (const std::string_view card : split(asked.cards, ',')) {
      if (!trimmed(card).empty()) transfer.cards.emplace_back(trimmed(card));
    }
  });
}

}  // namespace shoal
