# prometheus --config.file=monitoring/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # HoldlightDown looks for this job name.
  - job_name: holdlight
    static_configs:
      - targets: ["127.0.0.1:7412"]
