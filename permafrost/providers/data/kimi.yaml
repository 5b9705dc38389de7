# Moonshot's Kimi: an automatic cache. It ignores markers, and one field picks an entry's lifetime.
url: https://api.moonshot.ai
hosts: [api.moonshot.ai, api.moonshot.cn]
dialects: [messages, chat]
roots: {messages: /anthropic/v1, count_tokens: /anthropic/v1}
must_ask_usage: true

grain: 256  # a block, whose size is unconfirmed
settle_ms: 2500
fixed_lifetime: true
keepalive_interval_s: 270
keepalive_idle_stop_s: 3600
overflow: exceeded model token limit
has_chat_template: true
confines_calls: true  # unpublished, so every tool is declared
steps: {lift_lifetime: true}

catalogue: moonshotai
usual: [kimi-k3*]
