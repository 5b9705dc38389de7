# Ollama: each slot keeps the last prompt that it ran.
kind: engine
url: http://127.0.0.1:11434
dialects: [messages, chat, responses]
loaded_path: /api/ps
load_path: /api/generate
context_advice: Start Ollama with a larger OLLAMA_CONTEXT_LENGTH.
omits_zero_count: true
count_advice: Upgrade Ollama to a release after 0.33.2, which needs no flag.
must_ask_usage: true

grain: 1
unit_interval: 128
cache_life_s: 86400  # it evicts for room, and not by time
has_chat_template: true
confines_calls: true
