# docs/operations.md says what to do about each.
groups:
  - name: modelshelf
    rules:
      - alert: ModelshelfDown
        # Without the label `container`, which the operator sets, it must have answered that day.
        expr: >-
          up{container="modelshelf"} == 0
          or up == 0 and on (job, instance) last_over_time(modelshelf_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The sidecar on {{ $labels.instance }} does not answer.

      - alert: ModelshelfNoRoom
        expr: increase(modelshelf_failures_total{code=~"cache_full|too_large"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Loads on {{ $labels.instance }} are refused with {{ $labels.code }}.

      - alert: ModelshelfSourceFailing
        expr: >-
          rate(modelshelf_poll_failures_total[5m]) / rate(modelshelf_polls_total[5m]) > 0.5
          or sum without (code) (rate(modelshelf_failures_total{code=~"upstream_.*"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A source refuses {{ $labels.instance }}, or does not answer.

      - alert: ModelshelfBrokenModel
        expr: >-
          sum without (code) (increase(modelshelf_failures_total{code=~"invalid_model|checksum_mismatch"}[15m]))
          + increase(modelshelf_load_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A model on {{ $labels.instance }} is damaged, or fails to load.

      - alert: ModelshelfOutdated
        expr: modelshelf_outdated_models > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} models on {{ $labels.instance }} serve an older version than they should."

      - alert: ModelshelfCacheTooSmall
        # Past 1%, the 99th percentile of requests waits for a download that room would have saved.
        expr: >-
          rate(modelshelf_refetches_total[1h])
          / (sum without (tier) (rate(modelshelf_hits_total[1h]))
             + ignoring (tier) rate(modelshelf_misses_total{tier="disk"}[1h])) > 0.01
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests on {{ $labels.instance }} fetch an evicted model again."

      - alert: ModelshelfPollsBehind
        expr: time() - modelshelf_oldest_check_timestamp_seconds > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A model on {{ $labels.instance }} was last checked {{ $value | humanizeDuration }} ago.

      - alert: ModelshelfRequestsFailing
        # The 4xx are the callers' mistakes, but for 422, which is a model that cannot be loaded.
        expr: >-
          sum by (job, model) (rate(modelshelf_requests_total{code=~"5..|422"}[5m]))
          / sum by (job, model) (rate(modelshelf_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for the model '{{ $labels.model }}' fail."

      - alert: ModelshelfRequestsSlow
        expr: >-
          histogram_quantile(0.99, sum by (job, model, le) (rate(modelshelf_request_seconds_bucket[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The slowest 1% of the requests for the model '{{ $labels.model }}' take {{ $value | humanizeDuration }}.

      - alert: ModelshelfWorkersDying
        expr: increase(modelshelf_worker_deaths_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: Models on {{ $labels.instance }} keep ending their workers.
