# Prometheus alert rules. The first expects a scrape job called relight.
groups:
  - name: relight
    rules:
      - alert: RelightDown
        expr: up{job="relight"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: RelightEngineDown
        expr: relight:engine_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.instance }} has had no engine for a minute"
      - alert: RelightEngineKeepsFailing
        expr: sum without (cause) (increase(relight:engine_restarts_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps replacing its engine. Its crash reports say why"
      - alert: RelightOutOfMemory
        expr: increase(relight:engine_restarts_total{cause="out_of_memory"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ran out of memory, and has a smaller batch until it is restarted"
      - alert: RelightRequestQuarantined
        expr: increase(relight:requests_quarantined_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A request crashes the engine of {{ $labels.instance }}. The log names it"
      - alert: RelightRepliesFailing
        expr: >-
          sum without (finished_reason) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum without (finished_reason) (rate(vllm:request_success_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the replies of {{ $labels.instance }} end in an error"
      - alert: RelightQueueNotDraining
        expr: vllm:num_requests_waiting > vllm:num_requests_running
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More requests wait than run on {{ $labels.instance }}"
      - alert: RelightCacheTooSmall
        expr: rate(vllm:num_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} computes sequences again for want of KV cache"
