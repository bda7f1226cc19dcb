# What the Compose profile `prometheus` scrapes. The learner's port is open only on the project's own network.
scrape_configs:
  - job_name: impala
    scrape_interval: 5s
    static_configs:
      - targets: [learner:9464]
