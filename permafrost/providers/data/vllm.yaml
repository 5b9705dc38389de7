# vLLM: a cache of blocks, which all requests share.
kind: engine
url: http://127.0.0.1:8000
dialects: [messages, chat, responses]
owned_by: vllm
context_advice: Raise vLLM's --max-model-len.
omits_zero_count: true
count_advice: Start vLLM with --enable-prompt-tokens-details.
must_ask_usage: true

grain: 16  # far more on hybrid models
unit_interval: 128
cache_life_s: 86400  # it evicts for room, and not by time
cache_salt: [messages, chat, responses]  # older releases ignore it on Messages
has_chat_template: true
confines_calls: true
