apiVersion: 1
providers:
  - name: Permafrost
    folder: Permafrost
    type: file
    options: {path: /etc/grafana/dashboards}
