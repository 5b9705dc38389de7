# DeepSeek: an automatic cache behind three dialects, and prices that double at peak hours.
url: https://api.deepseek.com
hosts: [api.deepseek.com]
key_shape: "sk-[0-9a-f]{32}$"
key_shape_is_common: true
name_hint: deepseek
dialects: [messages, chat, responses]
probe_model: deepseek-flash
roots: {messages: /anthropic/v1, count_tokens: /anthropic/v1, chat: /, responses: /, models: /}
balance_path: /user/balance
keeps_state: false
splits_by_user: true
outputs_follow_calls: true
needs_reasoning: true
default_effort: high
efforts: {medium: high, xhigh: high, minimal: low, ultra: max}

unit_interval: 2048  # unpublished; only the estimate of savings and the doctor's slack use it
write_delay_s: 6
settle_ms: 2500
cache_life_s: 14400
keepalive_interval_s: 1800  # an unused entry is said to last from hours to days

# The catalogue is not used, because it charges peak prices on weekends and holidays.
peak: {time_zone: Asia/Shanghai, hours: [9, 10, 11, 14, 15, 16, 17], country: CN}
models:
- name: deepseek-v4-pro
  aliases: [claude-opus*]
  concurrency: 500
  yuan_per_dollar: 75/11
  prices:
  - {since: 2026-08-16T16:00Z, hit: 0.022, miss: 0.66, output: 1.98, peak_multiplier: 2}
- name: deepseek-flash
  aliases: [deepseek-v4-flash, deepseek-v4-flash-vision-exp, claude*]
  loads_tools_in_place: true
  concurrency: 2500
  yuan_per_dollar: 20/3
  prices:
  - {since: 2026-08-16T16:00Z, hit: 0.007, miss: 0.22, output: 0.66, peak_multiplier: 2}
  - {since: 2026-09-10T04:00Z, hit: 0.003, miss: 0.15, output: 0.60, peak_multiplier: 2}
# Published only as CNY 5; these are dollars at the ratio of Flash's two price lists.
searches:
- {since: 2026-11-01T00:00+08:00, usd: 0.75}
- {since: 2026-11-18T12:00+08:00, usd: 0}
search_yuan_per_dollar: 20/3
