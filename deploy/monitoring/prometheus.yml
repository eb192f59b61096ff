global:
  scrape_interval: 5s

scrape_configs:
  - job_name: farspan
    static_configs:
      - targets: ["gateway:9400"]
