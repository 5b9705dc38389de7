# OpenRouter: each model has the cache of whoever serves it, and each reply says what it cost.
url: https://openrouter.ai
hosts: [openrouter.ai]
key_shape: sk-or-
dialects: [messages, chat, responses]
roots: {messages: /api/v1, count_tokens: /api/v1, chat: /api/v1, responses: /api/v1, models: /api/v1}
reports_cost: true
affinity_header: x-session-id  # the header's form of `session_id`

settle_ms: 2500
keepalive_interval_s: 540  # a session stays with its provider for 10 idle minutes
has_chat_template: true
confines_calls: true  # unpublished, so every tool is declared
caches_like:
  "*anthropic/*": anthropic
  claude*: anthropic
  "*openai/gpt-oss*": openrouter
  "*openai/*": openai
  # Here Alibaba caches these only at markers.
  qwen/qwen3-max: anthropic
  qwen/qwen-plus: anthropic
  qwen/qwen3.6-plus: anthropic
  qwen/qwen3-coder-plus: anthropic
  qwen/qwen3-coder-flash: anthropic

catalogue: openrouter
models:
- {name: "*anthropic/*", loads_tools_in_place: true}
- {name: "anthropic/claude-*[a-z]-[5-9]*", min_cached: 512}
- {name: anthropic/claude-haiku-4.5, min_cached: 4096}
- {name: "anthropic/claude-opus-4.[56]", min_cached: 4096}
- {name: anthropic/claude-opus-4.7, min_cached: 2048}
- {name: anthropic/claude-sonnet-5, min_cached: 1024}
- {name: "openai/gpt-5.[6-9]*", shares_heads: false}
- {name: "openai/gpt-[6-9]*", shares_heads: false}
