# Alert rules for the metrics of `mindspeed-perf watch`. Add this file to `rule_files` in prometheus.yml.
groups:
  - name: mindspeed-perf
    rules:
      - alert: MindspeedPerfDown
        expr: |
          mindspeed_perf_phase{phase="training"} == 1
          and ignoring (phase, verdict) mindspeed_perf_verdict{verdict="down"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has stalled, stopped or failed."

      # A sound job can be quiet for minutes in these phases.
      - alert: MindspeedPerfDownOutsideSteps
        expr: |
          mindspeed_perf_phase{phase=~"startup|checkpoint|evaluation"} == 1
          and ignoring (phase, verdict) mindspeed_perf_verdict{verdict="down"} == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has stalled, stopped or failed in its {{ $labels.phase }}."

      # For a hang that the ranks do not notice. It uses the watch's clock, so an old file is no hang.
      # The time in other phases does not count, since no step ends there.
      - alert: MindspeedPerfHang
        expr: |
          mindspeed_perf_refresh_timestamp_seconds - mindspeed_perf_last_step_timestamp_seconds
            > 300 + 10 * mindspeed_perf_last_step_duration_seconds
          and ignoring (phase) min_over_time(mindspeed_perf_phase{phase="training"}[5m]) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has finished no step for over 10 minutes."

      # It looks back an hour, to see a watch that can no longer be scraped. A watch may move to another host.
      - alert: MindspeedPerfStaleData
        expr: |
          time() - max without (instance) (last_over_time(mindspeed_perf_refresh_timestamp_seconds[1h])) > 300
          unless max without (instance, phase) (last_over_time(mindspeed_perf_phase{phase="ended"}[1h])) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The watch of {{ $labels.run }} has given no new data for over 5 minutes."

      - alert: MindspeedPerfUnreadable
        expr: mindspeed_perf_phase{phase="unreadable"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The watch cannot read {{ $labels.run }}."

      - alert: MindspeedPerfSlowdown
        expr: |
          mindspeed_perf_samples_per_second < 0.85 * quantile_over_time(0.5, mindspeed_perf_samples_per_second[6h])
          unless ignoring (phase) mindspeed_perf_phase{phase="ended"} == 1
          unless ignoring (verdict) mindspeed_perf_verdict{verdict="down"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The throughput of {{ $labels.run }} is over 15% below its median of the last 6 hours."

      # It stays on when a slowdown has become the median. The bubble is lost by design.
      - alert: MindspeedPerfCostlyFault
        expr: |
          max without (ranks) (mindspeed_perf_finding_gain_ratio{cause!="bubble"}) > 0.1
          unless ignoring (cause, phase) mindspeed_perf_phase{phase="ended"} == 1
          unless ignoring (cause, verdict) mindspeed_perf_verdict{verdict="down"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cause }} costs {{ $labels.run }} about {{ $value | humanizePercentage }} of its time."

      - alert: MindspeedPerfMemoryRunningOut
        expr: |
          (mindspeed_perf_memory_headroom_ratio < 0.03 or mindspeed_perf_memory_time_left_seconds < 6 * 3600)
          unless ignoring (phase) mindspeed_perf_phase{phase="ended"} == 1
          unless ignoring (verdict) mindspeed_perf_verdict{verdict="down"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has under 3% of a device's memory free, or a leak fills its memory within 6 hours."
