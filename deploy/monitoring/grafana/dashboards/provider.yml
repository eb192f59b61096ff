apiVersion: 1
providers:
  - name: farspan
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
