# Z.ai's GLM: an automatic cache, whose minimum and lifetime are not published.
url: https://api.z.ai
hosts: [api.z.ai, open.bigmodel.cn]
key_shape: '[0-9a-f]{32}\.[A-Za-z0-9]{16}$'
key_shape_is_common: true
dialects: [messages, chat]
roots:
  messages: /api/anthropic/v1
  count_tokens: /api/anthropic/v1
  chat: /api/paas/v4
  models: /api/paas/v4

settle_ms: 2500
has_chat_template: true
confines_calls: true  # unpublished, so every tool is declared

catalogue: zai
