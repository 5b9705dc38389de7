# MiniMax: an automatic cache. Markers would only add a fee for writing, so they are taken out.
url: https://api.minimax.io
hosts: [api.minimax.io, api.minimaxi.com]
dialects: [messages, chat]
roots: {messages: /anthropic/v1, count_tokens: /anthropic/v1}
must_ask_usage: true

min_cached: 512
settle_ms: 2500
overflow: context window exceeds limit
has_chat_template: true
confines_calls: true  # unpublished, so every tool is declared

catalogue: minimax
