# Vendors that have no file of their own. Their keys are still sent to nobody else.
github: {hosts: [models.github.ai, api.githubcopilot.com], key_shape: "gh[pousr]_|github_pat_"}
groq: {hosts: [api.groq.com], key_shape: gsk_}
xai: {hosts: [api.x.ai], domains: [api.x.ai], key_shape: xai-}
huggingface:
  hosts: [router.huggingface.co]
  domains: [huggingface.co, huggingface.cloud]
  key_shape: hf_
