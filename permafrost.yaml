# A config file to start from. Use it with: twistd permafrost --config permafrost.yaml
# Each value is the default, and each line that is commented out is an example.
# docs/settings.md says what every setting means. ${NAME} stands for an environment variable.

listen: tcp:8787:interface=127.0.0.1
metrics_listen: tcp:9787:interface=127.0.0.1

state_dir: ~/.permafrost
# database: postgresql://user:${PASSWORD}@host/name?sslmode=verify-full
# admin_token: ${PERMAFROST_ADMIN_TOKEN}
# metrics: {token: "${PERMAFROST_METRICS_TOKEN}"}
log_format: text

mode: aggressive
holdout: 0
share: org
late_tools: auto
probe: off
probe_monthly_usd: 1
pin_instructions: false
# rules: {new-skills: {like: skills, starts: 'You can use these skills:'}, todo-nudge: off}
recording: false
# dump_dir: dumps
own_keys: true

# time_zone: Asia/Tokyo
budget_warning: 0.8
ledger_days: 90

# organisation: {monthly_usd: 2000, session_usd: 20, aliases: {"claude-*": deepseek-flash}}
# teams:
#   web: {monthly_usd: 500, models: [deepseek-flash]}
# developers:
#   ana: {team: web, daily_usd: 25}
# keys:
#   ci: {developer: build-bot, key: "${CI_KEY}", concurrency: 4}

upstreams:
  deepseek:
    provider: deepseek
    url: https://api.deepseek.com
    # api_key: ${DEEPSEEK_API_KEY}
    # checks_keys: true
    # concurrency: 500
    # prices: [{model: deepseek-flash, since: 2027-02-01T00:00Z, hit: 0.003, miss: 0.15, output: 0.6, peak_multiplier: 2}]
    # search_usd_per_1000: 0
    # messages_url: https://gateway.example/anthropic
    # ca_file: corporate-ca.pem
    # holidays: [2027-09-03]
    # steps: {shared_head: false}

coalesce:
  enabled: true
  release: first_byte
  # settle_ms: 2500
  timeout_s: 30
  min_tokens: 4096
  warm_s: 3600
  heads: 1600

keepalive:
  enabled: false
  interval_s:
  idle_stop_s:
  lifetime_s:
  memory_mib: 64
  daily_usd: 1
  budget_reserve: 0.25

timeouts:
  headers_s: 30
  body_s: 300
  queue_s: 120
  connect_s: 15
  first_byte_s: 900
  silence_s: 300
  stalled_client_s: 300
  drain_s: 60
  lame_duck_s: 3
  lease_s: 60

limits:
  body_mib: 48
  buffered_mib: 1024
  connections: 10000
  count_tokens_per_minute: 600

lineages:
  retention_days: 14
  memory_mib: 64
  disk_mib: 1024
