global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs: [{targets: ["alertmanager:9093"]}]

scrape_configs:
  - job_name: permafrost # the rules go by this name
    authorization:
      credentials_file: /var/lib/secrets/metrics_token # a copy of the service's scrape token
    static_configs:
      - targets: ["permafrost:9787"] # every node's metrics_listen, and not the load balancer
