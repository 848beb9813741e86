#include "apps/router/sglang_router_flags.h"

namespace shoal::router {

void declare_sglang_router_flags(FlagTable& flags) {
  flags.section("SGLang's other flags");
  flags.ignore("prometheus-port= prometheus-host= prometheus-duration-buckets+",
               "/metrics is on --port, with fixed buckets");
  flags.ignore("worker-startup-timeout-secs= worker-startup-check-interval=",
               "a starting worker is checked every second, for as long as it takes");
  flags.ignore(
      "retry-initial-backoff-ms= retry-max-backoff-ms= retry-backoff-multiplier= "
      "retry-jitter-factor=",
      "a retry goes to another worker, at once");
  flags.ignore("cb-success-threshold= cb-window-duration-secs=",
               "one success clears a worker's failures");
  flags.ignore("queue-size= queue-timeout-secs=", "requests queue on the workers");
  flags.ignore("eviction-interval-secs=", "old prefixes are forgotten as new ones come");
  flags.ignore("max-payload-size=", "a body may have 64 MiB, as on a worker");
  flags.ignore("dp-aware", "each worker spreads requests over its own ranks");
  flags.ignore("mini-lb", "there is one router");
  flags.ignore("log-dir= request-id-headers* enable-trace otlp-traces-endpoint=",
               "the log goes to stderr, and there are no traces");
  flags.ignore(
      "model-path|model= tokenizer-path= chat-template= reasoning-parser= tool-call-parser= "
      "tokenizer-cache-enable-l0 tokenizer-cache-l0-max-entries= tokenizer-cache-enable-l1 "
      "tokenizer-cache-l1-max-memory=",
      "the workers tokenise and parse");
  flags.ignore(
      "selector+ prefill-selector+ decode-selector+ service-discovery-port= "
      "service-discovery-namespace= bucket-adjust-interval-secs= max-idle-secs= "
      "assignment-mode= "
      "oracle-wallet-path= oracle-tns-alias= oracle-connect-descriptor= oracle-username= "
      "oracle-password= oracle-pool-min= oracle-pool-max= oracle-pool-timeout-secs= "
      "postgres-db-url= postgres-pool-max= redis-url= redis-pool-max= redis-retention-days=",
      "it only tunes a feature that is refused");
  flags.refuse("service-discovery", "name each worker, or add it with POST /workers");
  flags.refuse("enable-igw backend=sglang mcp-config-path= history-backend=memory,none",
               "the router relays to workers of one model, and keeps no conversations");
  flags.refuse("client-cert-path= client-key-path= rate-limit-tokens-per-second=",
               "put a proxy in front of the router for this");
  flags.refuse(
      "control-plane-api-keys* control-plane-audit-enabled jwt-issuer= jwt-audience= "
      "jwt-jwks-uri= jwt-role-mapping*",
      "--admin-api-key guards the routes that change workers");
}

}  // namespace shoal::router
