# The starting point for a server that the operator describes. Its `url` is a base URL as OpenAI's
# clients take it, which usually ends in /v1.
kind: server
name_hint: compatible
dialects: [chat]
optional_dialects: [messages, responses]
roots: {messages: /, count_tokens: /, chat: /, responses: /, models: /}
must_ask_usage: true

settle_ms: 2500
optional_caches: {ephemeral: anthropic}
steps: {late_tools: false, cache_key: true, fold_system: true}
