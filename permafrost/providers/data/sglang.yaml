# SGLang: a tree of prefixes, which all requests share.
kind: engine
url: http://127.0.0.1:30000
dialects: [messages, chat, responses]
owned_by: sglang
context_advice: Raise SGLang's --context-length.
omits_zero_count: true
count_advice: Start SGLang with --enable-cache-report.
must_ask_usage: true

grain: 1  # its --page-size
unit_interval: 128
cache_life_s: 86400  # it evicts for room, and not by time
cache_salt: [chat]
has_chat_template: true
confines_calls: true
