# Ollama: each slot keeps the last prompt that it ran.
kind: engine
url: http://127.0.0.1:11434
dialects: [messages, chat, responses]
must_ask_usage: true

grain: 1
unit_interval: 128
has_chat_template: true
confines_calls: true
