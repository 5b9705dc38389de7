# OpenAI: an automatic cache, which older models route by `prompt_cache_key`.
url: https://api.openai.com
hosts: [api.openai.com]
domains: [api.openai.com]
key_shape: sk-(proj-|svcacct-|admin-|None-|.*T3BlbkFJ)
name_hint: open.?ai|gpt
dialects: [chat, responses]
must_ask_usage: true
chat_limit: max_completion_tokens

min_cached: 1024
settle_ms: 2500
cache_life_s: 1800
keepalive_interval_s: 1500  # an entry lasts half an hour
# From GPT-6.2 on, reasoning is dropped if earlier tools or turns change, so tools keep their first order.
only_steps: [tool_order, cache_control, stable_bytes, cache_key, pins]
sorts_tools: false

catalogue: openai
usual: [gpt-5.5, gpt-*-astra, gpt-*-sol, gpt-*-terra, gpt-*-luna]
models:
- {name: "*", routed_by_key: true}
- {name: gpt-5-search-api, aliases: [gpt-5-search-api-20*]}
# Codex's reviewer has no price of its own. OpenAI has said that it runs on this model.
- {name: codex-auto-review, priced_as: gpt-5.6-luna, shares_heads: false}
# From GPT-5.6 on, writes have a fee and are made only at the end of a prompt. The catalogue lacks
# the write that lasts 12 hours.
- {name: "gpt-5.[6-9]*", routed_by_key: false, shares_heads: false, long_write_multiplier: 2.5}
- {name: "gpt-[6-9]*", routed_by_key: false, shares_heads: false, long_write_multiplier: 2.5}
searches: [{usd: 10}]
fees:
  gpt-6-astra:
    tiers: {ultrafast: 6}
    tools: &tools
      search_preview: 0.015  # on top of the price of a search
      file_search: 0.0025
      container 1g: 0.03
      container 4g: 0.12
      container 16g: 0.48
      container 64g: 1.92
      # For one token: 5e-6 is $5 a million.
      gpt-image-1 text_input: 5e-6
      gpt-image-1 image_input: 10e-6
      gpt-image-1 output: 40e-6
      gpt-image-1 text_hit: 1.25e-6
      gpt-image-1 image_hit: 2.5e-6
      gpt-image-1 text_output: 40e-6
      gpt-image-1-mini text_input: 2e-6
      gpt-image-1-mini image_input: 2.5e-6
      gpt-image-1-mini output: 8e-6
      gpt-image-1-mini text_hit: 0.2e-6
      gpt-image-1-mini image_hit: 0.25e-6
      gpt-image-1-mini text_output: 8e-6
      gpt-image-1.5 text_input: 5e-6
      gpt-image-1.5 image_input: 8e-6
      gpt-image-1.5 output: 32e-6
      gpt-image-1.5 text_hit: 1.25e-6
      gpt-image-1.5 image_hit: 2e-6
      gpt-image-1.5 text_output: 10e-6
      gpt-image-2 text_input: 5e-6
      gpt-image-2 image_input: 8e-6
      gpt-image-2 output: 30e-6
      gpt-image-2 text_hit: 1.25e-6
      gpt-image-2 image_hit: 2e-6
      gpt-image-2 text_output: 30e-6
      gpt-image-2.5-flare text_input: 5e-6
      gpt-image-2.5-flare image_input: 8e-6
      gpt-image-2.5-flare output: 30e-6
      gpt-image-2.5-flare text_hit: 1.25e-6
      gpt-image-2.5-flare image_hit: 2e-6
      gpt-image-2.5-flare text_output: 30e-6
      gpt-image-2.5-sunburst text_input: 5e-6
      gpt-image-2.5-sunburst image_input: 8e-6
      gpt-image-2.5-sunburst output: 30e-6
      gpt-image-2.5-sunburst text_hit: 1.25e-6
      gpt-image-2.5-sunburst image_hit: 2e-6
      gpt-image-2.5-sunburst text_output: 30e-6
  "*": {tiers: {flex: 0.5}, tools: *tools}
