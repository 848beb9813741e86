#include "server/app/sglang_flags.h"

#include "base/json_file.h"
#include "base/nearest.h"

namespace shoal {
namespace {

void declare_ignored_flags(FlagTable& flags) {
  flags.ignore("trust-remote-code", "no code from a checkpoint is ever run");
  flags.ignore(
      "decode-attention-backend= prefill-attention-backend= sampling-backend= "
      "enable-flashinfer-mla flashinfer-mla-disable-ragged enable-flashmla disable-mla "
      "triton-attention-reduce-in-fp32 triton-attention-num-kv-splits= "
      "triton-attention-split-tile-size= disable-chunked-prefix-cache "
      "enable-flashinfer-moe enable-triton-kernel-moe enable-flashinfer-cutlass-moe "
      "enable-flashinfer-trtllm-moe enable-flashinfer-mxfp4-moe enable-flashinfer-cutedsl-moe "
      "flashinfer-mxfp4-moe-precision= disable-flashinfer-cutlass-moe-fp4-allgather "
      "fp4-gemm-backend= bf16-gemm-backend= enable-tf32-matmul nsa-prefill= "
      "nsa-decode= dsa-prefill-backend|nsa-prefill-backend= dsa-decode-backend|nsa-decode-backend= "
      "dsa-topk-backend= n-share-experts-fusion= "
      "disable-shared-experts-fusion enforce-shared-experts-fusion enable-fused-qk-norm-rope "
      "enable-page-major-kv-layout enable-unified-memory c128-page-size= mlx-enable-sampling "
      "no-enable-tf32-matmul no-enable-fused-qk-norm-rope enable-lean-attention "
      "enable-nvidia-megakernel enable-amd-monokernel monokernel-backend= dsa-triton-union= "
      "enable-dsa-fused-indexer no-enable-dsa-fused-indexer enable-flashmla-prefill-token-packing "
      "no-enable-flashmla-prefill-token-packing mamba-backend= linear-attn-backend= "
      "linear-attn-decode-backend= linear-attn-prefill-backend= linear-attn-verify-backend=",
      "each device has one set of kernels");
  flags.ignore(
      "enable-torch-compile torch-compile-max-bs= enable-torch-compile-debug-mode "
      "enable-flashinfer-autotune disable-flashinfer-autotune flashinfer-autotune-skip-ops+ "
      "warmups= skip-server-warmup",
      "nothing is compiled or tuned at run time");
  flags.ignore(
      "disable-cuda-graph-padding enable-profile-cuda-graph disable-overlap-cg-plan "
      "enable-cudagraph-gc enable-piecewise-cuda-graph disable-piecewise-cuda-graph "
      "enforce-piecewise-cuda-graph piecewise-cuda-graph-tokens+ piecewise-cuda-graph-max-tokens= "
      "piecewise-cuda-graph-compiler= enable-breakable-cuda-graph debug-cuda-graph "
      "cuda-graph-config= cuda-graph-backend-decode= cuda-graph-backend-prefill= "
      "cuda-graph-max-bs-prefill= cuda-graph-bs-prefill+ cuda-graph-tc-compiler= "
      "disable-prefill-cuda-graph cuda-graph-max-seq-len-prefill= "
      "cuda-graph-prefill-max-context|context-bucket=",
      "decode steps are padded and captured whole, and prefill steps never are");
  flags.ignore("cuda-graph-persistence= cuda-graph-persistence-config=",
               "graphs are captured at each start, and never saved");
  flags.ignore("enable-fp32-lm-head enable-nan-detection crash-on-nan=",
               "logits are always FP32, and a non-finite one always ends its request");
  flags.ignore(
      "tokenizer-backend= tokenizer-worker-num= detokenizer-worker-num= "
      "enable-tokenizer-batch-encode disable-tokenizer-batch-decode enable-dynamic-batch-tokenizer "
      "dynamic-batch-tokenizer-batch-size= dynamic-batch-tokenizer-batch-timeout= "
      "batch-notify-size= gc-warning-threshold-secs= gc-threshold+ custom-sigquit-handler= "
      "model-impl|impl= use-ray gc-freeze-on-idle-secs= enable-http-worker-reuseport",
      "the server is native code, with one tokenizer and one decoder");
  flags.ignore(
      "enable-mixed-chunk num-continuous-decode-steps= scheduler-recv-interval= sleep-on-idle "
      "prefill-max-requests= min-free-slots-delay= retraction-policy= enable-prefill-delayer "
      "prefill-delayer-max-delay-passes= prefill-delayer-token-usage-low-watermark= "
      "prefill-delayer-forward-passes-buckets+ prefill-delayer-wait-seconds-buckets+ "
      "prefill-delayer-queue-min-ratio= prefill-delayer-max-delay-ms= enable-pdmux sm-group-num= "
      "pdmux-config-path= prefill-delayer-mode= prefill-delayer-fill-ratio= "
      "prefill-delayer-stall-ticks= prefill-delayer-ttft-ticks= prefill-delayer-kv-high-watermark= "
      "prefill-decode-interval= prefill-decode-interval-min-bs=",
      "prefill and decode share each step, and the last in the queue's order is preempted");
  flags.ignore("shortest-prefill-aging-factor= uniboost-gamma= enable-uniboost-gamma-ada",
               "it tunes a --schedule-policy that is served as fcfs");
  flags.ignore(
      "radix-eviction-policy= radix-cache-backend= enable-session-radix-cache strip-thinking-cache "
      "prefill-only-disable-kv-cache enable-lmcache lmcache-config-file= enable-flexkv "
      "flexkv-config-file= kv-events-config= radix-eviction-policy-config= "
      "enable-unified-cache-external-linker "
      "unified-cache-external-linker-backend= unified-cache-external-linker-config= "
      "enable-linker-mla-dedup",
      "there is one prefix cache, Shoal's own, and it evicts the least recently used");
  flags.ignore(
      "hicache-io-backend= hicache-mem-layout= hicache-storage-prefetch-policy= "
      "hicache-storage-backend-extra-config= disable-hicache-numa-detect "
      "hicache-host-memory-mode= hicache-host-memory-fraction= "
      "hicache-storage-prefetch-retry-poll-interval= hicache-storage-prefetch-retry-max-attempts= "
      "hicache-storage-key-scheme= hicache-storage-head-partition= "
      "hicache-storage-layer-partition=",
      "the cache's tiers have one way to lay out, copy and fetch pages");
  flags.ignore(
      "mamba-radix-cache-strategy|mamba-scheduler-strategy= mamba-track-interval= "
      "mamba-max-states-per-path= hybrid-cache-checkpoints-level=",
      "recurrent state is saved on the device, where requests branch and where they end");
  flags.ignore(
      "enable-int8-mamba-checkpoint int8-mamba-ckpt-size= enable-mamba-cache-stochastic-rounding "
      "mamba-cache-philox-rounds=",
      "recurrent state stays FP32");
  flags.ignore(
      "enable-linear-replayssm linear-replayssm-cache-len= "
      "enable-linear-replayssm-spec|enable-gdn-replayssm-spec",
      "a recurrence always keeps a log of its last positions, and undoes drafts with it");
  flags.ignore(
      "nccl-port= load-watch-interval= load-snapshot-publish-interval= prefill-round-robin-balance "
      "enable-nccl-nvls enable-p2p-check enable-mscclpp enable-symm-mem "
      "enable-torch-symm-mem pre-warm-nccl deepep-config= enable-flashinfer-allreduce-fusion "
      "enforce-disable-flashinfer-allreduce-fusion flashinfer-allreduce-fusion-backend= "
      "enable-aiter-allreduce-fusion|enable-rocm-allreduce-fusion enable-fused-moe-sum-all-reduce "
      "enable-attn-tp-input-scattered disable-attn-tp-gather "
      "enable-dp-attention-local-control-broadcast enable-single-batch-overlap fuseep-mode= "
      "enable-waterfill|enable-deepep-waterfill deepep-dispatcher-output-dtype= "
      "enable-tp-lm-head-all-to-all no-enable-tp-lm-head-all-to-all mooncake-ib-device= "
      "disable-aiter-allreduce-fusion-in-prefill disable-aiter-allreduce-fusion-in-decode "
      "boundary-reduction= deepep-v2-mode= flashinfer-a2a-dispatch-type=",
      "it tunes traffic between ranks, which is left to NCCL or UCX");
  flags.ignore(
      "enable-dense-mlp-attn-tp enable-shared-experts-attn-tp shared-experts-tp-size= "
      "lm-head-vp-size= enable-layernorm-sp layernorm-sp-min-tokens= "
      "enable-megamoe-for-layernorm-sp no-enable-megamoe-for-layernorm-sp",
      "the layout's own flags decide how this part is split, as `shoal plan` shows");
  flags.ignore(
      "expert-distribution-recorder-buffer-size= expert-balancedness-report-mode= "
      "tbo-token-distribution-threshold=",
      "loads are summed as they come, and halves are always equal");
  flags.ignore(
      "disaggregation-decode-tp= disaggregation-decode-dp= disaggregation-prefill-pp= pdlb-url= "
      "num-reserved-decode-tokens= disaggregation-decode-enable-offload-kvcache "
      "disaggregation-decode-polling-interval= disaggregation-decode-enable-fake-auto "
      "disaggregation-decode-extra-slots= "
      "disaggregation-decode-retraction-backup= optimistic-prefill-retries= "
      "optimistic-prefill-attempts= disaggregation-decode-allocation-policy= "
      "disaggregation-decode-host-receive-threshold= disaggregation-decode-first-token-stream= "
      "disaggregation-max-top-logprobs-num=",
      "it tunes a part of SGLang's disaggregation that has no counterpart here");
  flags.ignore("speculative-draft-load-format= speculative-draft-model-quantization=",
               "a draft model is loaded as the model is, in the format that its checkpoint has");
  flags.ignore("speculative-adaptive speculative-adaptive-config=",
               "the number of drafts adapts by default");
  flags.ignore(
      "speculative-attention-mode= speculative-token-map= speculative-draft-attention-backend= "
      "speculative-draft-kv-cache-dtype= "
      "speculative-draft-window-size|speculative-dflash-draft-window-size= "
      "speculative-moe-runner-backend= speculative-moe-a2a-backend= speculative-skip-dp-mlp-sync "
      "speculative-use-rejection-sampling speculative-ngram-min-match-window-size= "
      "speculative-ngram-max-match-window-size= speculative-ngram-match-type= "
      "speculative-ngram-branch-length= speculative-ngram-capacity= "
      "speculative-ngram-max-trie-depth= speculative-ngram-external-corpus-path= "
      "speculative-ngram-external-sam-budget= speculative-ngram-external-corpus-max-tokens= "
      "speculative-dflash-block-size= "
      "speculative-dspark-sps-table-path= speculative-dspark-confidence-sts-path= "
      "speculative-dspark-align-verify-tokens-to-graph-tier enable-beta-spec "
      "enable-multi-layer-eagle enable-draft-weights-cpu-backup spec-trace-dir= "
      "decrypted-draft-config-file= decoupled-spec-bind-endpoint= "
      "decoupled-spec-connect-endpoints= decoupled-spec-rank= uno-lora-path= "
      "speculative-domino-candidate-pool-size= speculative-dfly-block-size= "
      "speculative-use-block-verification speculative-dsa-topk-backend= "
      "speculative-draft-sink-size= speculative-dspark-lm-head-dtype= "
      "speculative-enable-w4a4-mxfp4-megamoe no-speculative-enable-w4a4-mxfp4-megamoe",
      "it only tunes SGLang's own drafters");
  flags.ignore("enable-response-store", "responses are always stored, within a bound");
  flags.ignore("disable-multimodal", "only text is ever served");
  flags.ignore("load-publish-endpoint=", "a router reads the load over HTTP");
  flags.ignore("grammar-backend= disable-outlines-disk-cache", "grammars always run on xgrammar");
  flags.ignore(
      "enable-metrics-for-all-schedulers enable-mfu-metrics collect-tokens-histogram "
      "prompt-tokens-buckets+ generation-tokens-buckets+ tokenizer-metrics-custom-labels-header= "
      "tokenizer-metrics-allowed-custom-labels+ export-metrics-to-file export-metrics-to-file-dir= "
      "enable-forward-pass-metrics forward-pass-metrics-worker-id= forward-pass-metrics-ipc-name= "
      "enable-trace trace-modules= otlp-traces-endpoint|oltp-traces-endpoint= otlp-service-name=",
      "/metrics has one set of series, for every scheduler, and there are no traces");
  flags.ignore(
      "log-level-http= log-requests-target+ uvicorn-access-log-exclude-prefixes* show-time-cost "
      "enable-request-time-stats-logging crash-dump-folder= soft-watchdog-timeout= "
      "enable-layerwise-nvtx-marker msprobe-dump-config= debug-tensor-dump-output-folder= "
      "debug-tensor-dump-layers+ debug-tensor-dump-prefill-only kv-canary= kv-canary-real-data= "
      "kv-canary-sweep-interval= log-schedule-decisions",
      "the logs go to the standard streams, and hold no probes or tensors");
  flags.ignore(
      "weight-loader-disable-mmap weight-loader-prefetch-checkpoints "
      "weight-loader-drop-cache-after-load delete-ckpt-after-loading startup-weight-load-mode= "
      "weight-cache-mode= weight-cache-socket= weight-cache-timeout= "
      "remote-instance-weight-loader-seed-instance-ip= "
      "remote-instance-weight-loader-backend= "
      "remote-instance-weight-loader-seed-instance-service-port= engine-info-bootstrap-port= "
      "remote-instance-weight-loader-send-weights-group-ports= modelexpress-config= "
      "remote-instance-weight-loader-start-seed-via-transfer-engine weight-cache-transport=",
      "weights are read from their files, which are left as they are");
  flags.ignore("enable-weights-cpu-backup", "released weights are read from their files again");
  flags.ignore(
      "disable-fast-image-processor image-processor-backend= mm-attention-backend= "
      "keep-mm-feature-on-device mm-max-concurrent-calls= mm-per-request-timeout= "
      "enable-broadcast-mm-inputs-process mm-process-config= mm-enable-dp-encoder "
      "enable-precise-embedding-interpolation limit-mm-data-per-request= enable-prefix-mm-cache "
      "enable-mm-global-cache mm-global-cache-backend= mm-feature-transport= "
      "mm-processor-worker-num= mm-io-worker-num= mm-preprocess-cache-size-mb= "
      "trust-mm-content-hashes allowed-media-domains+ media-url-max-file-size-mb= "
      "encoder-transfer-backend= encoder-bootstrap-port= enable-adaptive-dispatch-to-encoder "
      "language-model-only asr-max-buffer-seconds= asr-max-concurrent-sessions= "
      "enable-scattered-sconv qsa-indexer-dtype= ple-offload-embedding "
      "no-ple-offload-embedding ple-offload-backend= ple-offload-dir= "
      "inkling2-loop-num-passes= inkling2-loop-share-cache "
      "inkling2-tool-call-author-name-mode= no-mm-enable-dp-encoder enable-token-space-processor "
      "allow-private-media-hosts no-allow-private-media-hosts allow-local-media-files "
      "no-allow-local-media-files allowed-local-media-paths* media-url-timeout=",
      "it concerns model families that are not supported");
  flags.ignore(
      "enable-encoder-swa-bounded-replay enable-decoder-swa-bounded-replay "
      "no-enable-decoder-swa-bounded-replay",
      "prefill runs every layer on every token, which is exact");
  flags.ignore(
      "hybrid-kvcache-ratio* disable-hybrid-swa-memory swa-prefix-tails= dsv4-prefill-backend= "
      "dsv4-attn-backend= enable-deepseek-v4-fp4-indexer",
      "windowed attention has one set of kernels, and one pool that --swa-full-tokens-ratio sizes");
  flags.ignore(
      "pp-max-micro-batch-size|max-micro-batch-size= pp-async-batch-depth= enable-dynamic-chunking",
      "each stage has one step at a time, and the scheduler makes them equal");
  flags.ignore(
      "dsa-prefill-cp-mode|nsa-prefill-cp-mode= prefill-cp-mode= cp-strategy= cp-kv-layout= "
      "dcp-comm-backend= dcp-replicate-q-proj no-dcp-replicate-q-proj enable-cp-decode-attn-tp",
      "a rank takes an early and a late block of a step's tokens, and KV is split by layer");
  flags.ignore("engram-config= enable-hi-engram hi-engram-config=",
               "n-gram tables are always whole in each node's host memory");
  flags.ignore(
      "ds-channel-config-path= ds-heavy-channel-num= "
      "ds-heavy-token-num= ds-heavy-channel-type= ds-sparse-decode-threshold= "
      "offload-num-in-group= "
      "offload-prefetch-step= offload-mode= "
      "hisparse-config|hierarchical-sparse-attention-extra-config= dllm-block-size= "
      "dllm-algorithm-config= dllm-fdfo no-dllm-fdfo elastic-ep-join-rank-offset= "
      "elastic-ep-scale-timeout= http2-max-concurrent-streams= file-storage-path= sidecar-args= "
      "smg-http-sidecar-port|grpc-http-sidecar-port= "
      "watermark-algorithm= watermark-config= "
      "return-aux-hidden-state-layer-ids+ sampling-mask-max-tokens= "
      "prefill-kv-cache-dequant-dtype= enable-w4a4-mxfp4-megamoe moe-ascend-ops-config= "
      "elastic-ep-retiree-lifecycle= elastic-ep-reuse-cuda-graph paged-experts-num-resident= "
      "paged-experts-enable-disk paged-experts-host-memory-gb= "
      "disable-normalize-embedding grpc-response-timeout-secs= "
      "http2-initial-connection-window-size=",
      "it only tunes a feature that is refused");
}

// Some keys only tune reading. The others belong to loaders of other files.
void declare_loader_config(FlagTable& flags) {
  auto& text = flags.keep<std::string>();
  Flag& flag = flags.text("model-loader-extra-config=", text,
                          "--weight-loader-prefetch-num-threads sets how weights are read");
  flag.treatment = Treatment::kNoEffect;
  flag.checked([&](const std::string& source) {
    const std::vector<std::string> tuning{"enable_multithread_load", "num_threads",
                                          "max_inflight_bytes", "enable_gds"};
    if (text.empty()) return;
    const nlohmann::json given = parse_json_object(text, source, "drop the flag");
    for (const auto& item : given.items()) {
      if (std::ranges::count(tuning, item.key()) > 0) continue;
      throw invalid(
          fmt::format("{} is refused: its key {:?} is for another loader", source, item.key()),
          "drop the flag, or keep only " + either(tuning));
    }
  });
}

void declare_ignored_variables(FlagTable& flags) {
  flags.ignore(
      "SGLANG_ENABLE_JIT_DEEPGEMM SGLANG_JIT_DEEPGEMM_FAST_WARMUP SGLANG_JIT_DEEPGEMM_PRECOMPILE "
      "SGLANG_DG_CACHE_DIR",
      "nothing is compiled or tuned at run time");
  flags.ignore("SGLANG_HEALTH_CHECK_TIMEOUT SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION",
               "health checks answer at once and run no request");
  flags.ignore("MC_TE_METRIC", "the speed of KV transfer is in /metrics");
  flags.ignore("SGLANG_DISAGGREGATION_WAITING_TIMEOUT",
               "a request waits as long as its prefill server is heard from");
  flags.ignore("PYTHONUNBUFFERED", "the log is always written line by line");
}

void declare_refused_flags(FlagTable& flags) {
  flags.refuse(
      "moe-dp-size|moe-data-parallel-size=1 dwdp-size=1 "
      "elastic-ep-join-mode= elastic-ep-initial-size= max-ep-size= enable-elastic-expert-backup",
      "a server never grows past the ranks that it starts with, and reads lost experts from disk");
  flags.ignore("elastic-ep-rejoin", "a node that starts again rejoins by itself");
  flags.refuse("dense-dwdp-size|kda-dwdp-size=1 shared-experts-dwdp-size=1",
               "a rank holds its weights, and fetches none from its peers");
  flags.refuse("enable-pd-role-switch", "a server keeps the role that it starts with");
  flags.refuse("disaggregation-enable-kv-checksum",
               "KV in transfer has no checksum but the network's own");
  flags.refuse("gated-launch-port= checkpoint-prepare-on-startup",
               "start-up does not pause for an orchestrator");
  flags.refuse("enable-fp4-indexer enable-dsa-fp4-indexer indexer-kv-cache-dtype=",
               "sparse attention's index has one number format");
  flags.refuse("dtype=auto,bfloat16,bf16", "each device picks its own number formats");
  flags.refuse(
      "quantization-param-path= torchao-config= modelopt-quant= modelopt-checkpoint-restore-path= "
      "modelopt-checkpoint-save-path= modelopt-export-path= quantize-and-serve rl-quant-profile= "
      "enable-quant-communications",
      "only --quantization converts weights, and only as they load");
  flags.refuse("offload-group-size=-1 enable-hisparse enable-paged-experts",
               "only routed experts leave the GPU, with --offload-experts");
  flags.refuse("record-kt-gpu-expert-distribution",
               "the dump of --expert-distribution-recorder-mode stat says where experts are");
  flags.refuse(
      "custom-weight-loader* checkpoint-engine-wait-weights-before-ready decrypted-config-file= "
      "model-checksum*",
      "there is one loader, for plain safetensors");
  flags.refuse("tokenizer-mode=auto,slow model-config-parser=auto,hf",
               "Mistral's own tokenizer and configuration files are not read");
  flags.refuse(
      "is-embedding enable-multimodal enable-llama4-multimodal encoder-only language-only "
      "encoder-urls+ encoder-register-urls+ dllm-algorithm= multi-item-scoring-delimiter= "
      "enable-mis",
      "only text generation is supported");
  flags.refuse(
      "enable-double-sparsity speculative-accept-threshold-single=1,1.0 "
      "speculative-accept-threshold-acc=1,1.0 rl-on-policy-target= debug-tensor-dump-input-file= "
      "debug-tensor-dump-inject=False,false enable-watermark training-free-loop= "
      "enable-flashindexer",
      "it would change the model's output");
  flags.refuse(
      "speculative-eagle-topk=1 speculative-ngram-min-bfs-breadth=1 "
      "speculative-ngram-max-bfs-breadth=1",
      "drafts are single chains, not trees");
  flags.refuse("decoupled-spec-role=null", "drafts are made by the server that checks them");
  flags.refuse(
      "enable-custom-logit-processor forward-hooks= sidecar= tool-server= "
      "trust-request-chat-template",
      "the server runs no outside code");
  flags.refuse(
      "enable-return-hidden-states return-hidden-states-mode= "
      "enable-return-indexer-topk enable-return-aux-hidden-states",
      "replies carry no tensors");
  flags.refuse(
      "preferred-sampling-params= hf-chat-template-name= completion-template= "
      "enable-strict-thinking*false stream-response-default-include-usage enable-streaming-session",
      "requests are taken as they are sent, so set this in each request");
  flags.refuse("return-input-ids return-output-ids",
               "a chat gets its token ids by sending return_token_ids");
  flags.refuse("enable-prefill-weight-versions",
               "no cached prompt outlives an update, so the last version read all of it");
  flags.refuse("enable-http2 fastapi-root-path= grpc-mode smg-grpc-mode grpc-port=",
               "the server speaks HTTP/1.1, so put a proxy in front of it");
}

}  // namespace

void declare_sglang_flags(FlagTable& flags) {
  flags.section("SGLang's other flags");
  declare_ignored_flags(flags);
  declare_loader_config(flags);
  declare_ignored_variables(flags);
  declare_refused_flags(flags);
}

}  // namespace shoal
