# DEEPSEEK_API_KEY=sk-... docker compose -f deploy/compose.yaml up -d
# Every port is published on loopback only. Put TLS in front of 8787 before others use it.
name: permafrost

services:
  permafrost:
    build: {context: .., dockerfile: deploy/Dockerfile}
    environment:
      DEEPSEEK_API_KEY: ${DEEPSEEK_API_KEY:-}
      PERMAFROST_DATABASE: ${PERMAFROST_DATABASE:-}
      PERMAFROST_ADMIN_TOKEN: ${PERMAFROST_ADMIN_TOKEN:-}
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
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - prometheus:/prometheus
      - ./prometheus:/etc/prometheus:ro
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/organisation.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  state:
  prometheus:
  grafana:
