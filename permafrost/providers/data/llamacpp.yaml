# llama.cpp's llama-server: each slot keeps the last prompt that it ran.
kind: engine
url: http://127.0.0.1:8080
dialects: [messages, chat, responses]
owned_by: llamacpp
context_path: /props
context_advice: Raise llama-server's --ctx-size, which --parallel divides among its slots.
count_advice: Upgrade llama-server, whose newer builds give the count with no flag.
must_ask_usage: true

grain: 1
unit_interval: 128
cache_life_s: 86400  # it evicts for room, and not by time
overflow: exceeds the available context size
has_chat_template: true
confines_calls: true
