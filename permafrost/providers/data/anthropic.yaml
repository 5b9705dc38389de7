# Anthropic: a cache that is written only at markers, for a fee.
url: https://api.anthropic.com
hosts: [api.anthropic.com]
key_shape: sk-ant-
name_hint: anthropic|claude
dialects: [messages]
omits_zero_count: true
key_header: x-api-key

cache: ephemeral
min_cached: 1024
grain: 1
prewarms: true
keepalive_interval_s: 270
keepalive_idle_stop_s: 3600
overflow: prompt is too long
# Its newer models sign thinking together with all that came before, so no step here moves or adds
# text, and tools keep their first order.
checks_signatures: true
only_steps: [tool_order, stable_bytes, breakpoints]
sorts_tools: false
optional_steps: [sticky_beta]

catalogue: anthropic
usual: ["claude-*[a-z]-[5-9]*", "claude-*-4-[5-9]"]
models:
- {name: claude-mythos-5, priced_as: claude-fable-5}
- {name: claude-mythos-5-1, priced_as: claude-fable-5-1}
- {name: "*", loads_tools_in_place: true}
- {name: "claude-*[a-z]-[5-9]*", min_cached: 512}  # 5.6 is taken to be as 5.5 is
- {name: claude-3*-haiku*, min_cached: 2048}
- {name: claude-haiku-4-5, min_cached: 4096}
- {name: "claude-opus-4-[56]", min_cached: 4096}
- {name: claude-*-4-7, min_cached: 2048}
- {name: claude-sonnet-5, min_cached: 1024}
searches: [{usd: 10}]
us_only: 1.1
fees:
  # $0.05 an hour, for the least time that is billed, which is 5 minutes.
  "*": {tools: {container: 0.004166666667}}
