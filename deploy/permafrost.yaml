# The config of the container. ../docs/settings.md lists every setting.
listen: tcp:8787
metrics_listen: tcp:9787
log_format: json
database: ${PERMAFROST_DATABASE:-}
admin_token: ${PERMAFROST_ADMIN_TOKEN:-}
metrics:
  token: ${PERMAFROST_METRICS_TOKEN:-}
notices:
  to:
    - ${PERMAFROST_NOTICES_TO:-}
upstreams:
  deepseek:
    api_key: ${DEEPSEEK_API_KEY:-} # without it, developers use their own keys
