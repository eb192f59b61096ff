"""vLLM's flags that set nothing here: those that `farspan serve` accepts, and those that it refuses, with advice."""

from farspan.services.cli.arguments import ForeignFlag

# These ask for what Farspan does anyway, or only tune vLLM's insides, whatever their value.
_SWITCHES = """
    --async-scheduling --disable-cascade-attn --disable-chunked-mm-input --disable-custom-all-reduce
    --disable-fastapi-docs --disable-hybrid-kv-cache-manager --disable-log-requests --disable-log-stats
    --disable-uvicorn-access-log --enable-auto-tool-choice --enable-chunked-prefill --enable-dbo --enable-eplb
    --enable-flashinfer-autotune --enable-log-requests --enable-prompt-tokens-details --enable-request-id-headers
    --enable-tokenizer-info-endpoint --skip-mm-profiling --trust-remote-code --use-tqdm-on-load
"""
_TUNING = """
    --all2all-backend --attention-backend --attention-config -ac --block-size --code-revision --compilation-config -cc
    --disable-access-log-for-endpoints --distributed-executor-backend
    --distributed-timeout-seconds --eplb-config --gdn-prefill-backend --kernel-config --linear-backend
    --long-prefill-token-threshold --mamba-backend --mamba-block-size --mamba-cache-mode --max-cudagraph-capture-size
    --max-log-len --max-parallel-loading-workers --mm-encoder-attn-backend --mm-encoder-tp-mode --mm-processor-cache-gb
    --mm-processor-cache-type --model-loader-extra-config --moe-backend --optimization-level -O --performance-mode
    --prefix-caching-hash-algo --safetensors-load-strategy --stream-interval --swap-space --uvicorn-log-level
"""
_REASONING_PARSERS = (
    "deepseek_r1 gemma4 glm45 glm47 granite hy_v3 mimo minimax_m2 minimax_m3 mistral openai_gptoss qwen3"
)
_NO_LORA = "there is no LoRA; merge the adapter into the weights, and serve those"
_NO_POOLING = "only text generation is served, not embeddings, scores or classes"
_NO_PLUGINS = "no code is loaded from outside Farspan"

# The flags, the values that mean what Farspan does, and the advice for any other value.
_BY_VALUE = (
    ("--reasoning-parser", _REASONING_PARSERS, "leave it out, and the model's dialect splits off the reasoning"),
    ("--data-parallel-size -dp", "1", "use --workers for replicas of the model"),
    ("--pipeline-parallel-size -pp", "1", "use --tensor-parallel-size to split the model"),
    ("--prefill-context-parallel-size -pcp", "1", "use --tensor-parallel-size, or --prefill-workers"),
    ("--nnodes", "1", "start `farspan worker` with torchrun for one model on several hosts"),
    ("--seed", "0", "send a seed with each request"),
    ("--cpu-offload-gb", "0", "weights stay on the device; use --quantization or --tensor-parallel-size"),
    ("--runner --task", "auto generate", _NO_POOLING),
    ("--convert", "auto none", _NO_POOLING),
    ("--tokenizer-mode --config-format", "auto hf", "serve a checkpoint that has config.json and tokenizer.json"),
    ("--model-impl", "auto vllm", "only Farspan's own architectures are served"),
    ("--chat-template-content-format", "auto", "leave it out, and the form is found from the template"),
    ("--scheduling-policy", "fcfs priority", "requests are ordered by priority, then by age"),
    ("--logprobs-mode", "raw_logprobs", "logprobs are always the model's own, before sampling"),
    ("--response-role", "assistant", "replies are always the assistant's"),
    ("--mamba-cache-dtype --mamba-ssm-cache-dtype", "auto", "leave it out, as a state's type cannot be chosen"),
    ("--kv-offloading-backend", "native", "use --kv-offloading-size and --kv-offload-dir"),
    ("--lora-modules --max-loras --max-lora-rank --max-cpu-loras --lora-dtype", "", _NO_LORA),
    ("--pooler-config", "", _NO_POOLING),
    ("--kv-transfer-config", "", "use --prefill-workers, or --kv-offloading-size to offload the cache"),
    ("--num-gpu-blocks-override", "", "use --kv-cache-memory-bytes"),
    ("--rope-scaling --rope-theta", "", "put it in --hf-overrides"),
    ("--spec-method --spec-model --spec-tokens", "", "put it in --speculative-config"),
    ("--hf-token", "", "set HF_TOKEN"),
    ("--limit-mm-per-prompt", "", "the limits on media are fixed; --language-model-only refuses all media"),
    ("--mm-processor-kwargs --media-io-kwargs", "", "media is sized as the checkpoint and --media-size-rule say"),
    ("--allowed-local-media-path", "", "send files as data: URLs"),
    ("--max-logprobs", "", "leave it out, as the limit is fixed"),
    ("--structured-outputs-config --guided-decoding-backend", "", "leave it out; every request may have a schema"),
    ("--ssl-ca-certs --ssl-cert-reqs", "", "use --api-key, or check clients' certificates in a proxy"),
    ("--uds", "", "use --host and --port"),
    ("--middleware --logits-processors --tool-parser-plugin --reasoning-parser-plugin", "", _NO_PLUGINS),
)
# Switches that may only be off.
_OFF = (
    ("--enable-lora", _NO_LORA),
    ("--enable-sleep-mode", "stop the server to free its memory"),
    ("--enable-prompt-embeds --enable-mm-embeds", "send text, token ids, images or videos"),
    ("--enable-force-include-usage", "send stream_options.include_usage with each request"),
    ("--return-tokens-as-token-ids", "send return_token_ids with each request"),
    ("--skip-tokenizer-init", "leave it out; prompts of token ids are always served"),
    ("--disable-sliding-window", "a model's windows are always used"),
    ("--enable-log-outputs", "users' text is never logged"),
    ("--trust-request-chat-template", "use --chat-template"),
)

VLLM_FLAGS = {
    **dict.fromkeys(_SWITCHES.split(), ForeignFlag(is_switch=True)),
    **dict.fromkeys(_TUNING.split(), ForeignFlag()),
    "--cudagraph-capture-sizes": ForeignFlag(is_list=True),
    **{
        name: ForeignFlag(accepted=tuple(values.split()), advice=advice)
        for names, values, advice in _BY_VALUE
        for name in names.split()
    },
    **{
        name: ForeignFlag(is_switch=True, accepted=("false",), advice=advice)
        for names, advice in _OFF
        for name in names.split()
    },
}
