# Alibaba's Qwen, in Singapore. A marker switches the automatic cache off for its request and adds
# a fee for writing, so none is added. From Qwen4 on, both kinds of hit cost the same.
url: https://dashscope-intl.aliyuncs.com
hosts: [dashscope-intl.aliyuncs.com, dashscope-us.aliyuncs.com, dashscope.aliyuncs.com]
key_shape: "sk-[0-9a-f]{32}$"
key_shape_is_common: true
dialects: [messages, chat]
optional_dialects: [responses]
roots:
  messages: /apps/anthropic/v1
  count_tokens: /apps/anthropic/v1
  chat: /compatible-mode/v1
  responses: /compatible-mode/v1
  models: /compatible-mode/v1
must_ask_usage: true

keeps_markers: ["qwen-*", "qwen[1-3]", "qwen[1-3][.-]*"]
min_cached: 1024
settle_ms: 2500
overflow: Range of input length should be
has_chat_template: true
confines_calls: true  # unpublished, so every tool is declared

# The catalogue lacks Alibaba.
models:
- name: qwen4-max
  aliases: [qwen4-max-20*]
  prices: [{hit: 0.075, miss: 1.50, write: 1.875, long_write: 3, output: 4.50}]
- name: qwen3.8-max
  aliases: [qwen3.8-max-20*]
  prices: [{hit: 0.25, marked_hit: 0.17, miss: 2, write: 2.50, output: 6}]
- name: qwen3.8-flash
  aliases: [qwen3.8-flash-20*]
  prices: [{hit: 0.016, miss: 0.15, write: 0.20, output: 0.47}]
- {name: "qwen3*", min_cached: 256}
searches: [{usd: 10}]
