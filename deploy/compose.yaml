# DEEPSEEK_API_KEY=sk-... ALERTS_TO=https://hooks.slack.com/services/... docker compose -f deploy/compose.yaml up -d
# Every port is published on loopback only. Put TLS in front of 8787 before others use it.
name: permafrost

services:
  permafrost:
    build: &build {context: .., dockerfile: deploy/Dockerfile}
    environment: &environment
      DEEPSEEK_API_KEY: ${DEEPSEEK_API_KEY:-}
      PERMAFROST_DATABASE: ${PERMAFROST_DATABASE:-}
      PERMAFROST_ADMIN_TOKEN: ${PERMAFROST_ADMIN_TOKEN:-}
      PERMAFROST_METRICS_TOKEN: ${PERMAFROST_METRICS_TOKEN:-}
      PERMAFROST_NOTICES_TO: ${PERMAFROST_NOTICES_TO:-}
      TZ: ${TZ:-UTC}
    ports: ["127.0.0.1:8787:8787"]
    volumes:
      - state:/var/lib/permafrost
      - ./permafrost.yaml:/etc/permafrost/permafrost.yaml:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    stop_grace_period: 2m
    depends_on: &after_secrets
      secrets: {condition: service_completed_successfully}
    restart: unless-stopped

  secrets: # makes the passwords, the scrape token and Alertmanager's config, and ends
    build: *build
    command: [python, /opt/permafrost/make_secrets.py, /var/lib/secrets]
    environment:
      <<: *environment
      GRAFANA_PASSWORD: ${GRAFANA_PASSWORD:-}
      ALERTS_TO: ${ALERTS_TO:-}
    volumes:
      - state:/var/lib/permafrost
      - secrets:/var/lib/secrets
      - ./permafrost.yaml:/etc/permafrost/permafrost.yaml:ro
    network_mode: none
    read_only: true
    cap_drop: [ALL]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.config.file=/var/lib/secrets/prometheus_login.yml
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - prometheus:/prometheus
      - secrets:/var/lib/secrets:ro
      - ./prometheus:/etc/prometheus:ro
    depends_on: *after_secrets
    restart: unless-stopped

  alertmanager: # it has no login, so it publishes no port
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/var/lib/secrets/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    environment:
      ALERTS_TO: ${ALERTS_TO:-} # so that `up` starts it anew when this changes
    volumes:
      - alertmanager:/alertmanager
      - secrets:/var/lib/secrets:ro
    depends_on: *after_secrets
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /var/lib/secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/organisation.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - secrets:/var/lib/secrets:ro
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  state:
  secrets:
  prometheus:
  alertmanager:
  grafana:
