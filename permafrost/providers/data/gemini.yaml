# Gemini: an automatic cache with no guarantee and, on some models, cache objects for rent.
url: https://generativelanguage.googleapis.com
hosts: [generativelanguage.googleapis.com]
key_shape: 'AIza|ya29\.'
name_hint: gemini|google
dialects: [gemini]
omits_zero_count: true
key_header: x-goog-api-key

cache: gemini-context
min_cached: 4096
settle_ms: 2500
overflow: exceeds the maximum number of tokens
only_steps: [tool_order, stable_bytes, pins]

catalogue: google
catalogued: [gemini*, gemma*]  # the rest are sold only on Google Cloud
usual:
- gemini-2.5-pro
- gemini-[3-9]*-flash
- gemini-[3-9]*-flash-lite
- gemini-[3-9]*-flash-preview
- gemini-[3-9]*-pro-preview
- gemini-[4-9]-*n
models:
# Only a model that has a price for storage is given cache objects.
- name: gemini-3.8-flash
  storage: [{usd: 0.50}, {since: 2027-01-01T00:00Z, usd: 1}]
searches: [{usd: 14}]
fees:
  gemini-2.5-flash-lite:
    tiers: &tiers {flex: 0.5, priority: 1.8}
    tools: {maps: 0.025}
    searching: 0.035
    flex_hits: false
  gemini-2*: {tiers: *tiers, tools: {maps: 0.025}, searching: 0.035}
  gemini-3-flash-preview: {tiers: *tiers, flex_hits: false}
  gemini-3.1-pro-preview: {tiers: *tiers, flex_hits: false}
  "*": {tiers: *tiers}
