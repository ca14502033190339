groups:
  - name: holdlight-runs
    rules:
      # last_over_time carries the state across a restart of the sidecar, which lifts no hold.
      - alert: HoldlightStop
        expr: last_over_time(holdlight_stop[15m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} should stop: it fell and is not coming back"
          description: "`holdlight report` names the cause and the last good checkpoint. Roll back, stop, or `holdlight ack`."

      - alert: HoldlightHold
        expr: last_over_time(holdlight_state{state="hold"}[15m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is on hold: its frozen score fell"
          description: "Do not ship this checkpoint. Runs often recover; `holdlight status` says what would make it a stop."

      - alert: HoldlightNotGuarded
        expr: last_over_time(holdlight_unguarded[15m]) == 1 and last_over_time(holdlight_run_ended[15m]) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} is not guarded: a fall would go unseen"
          description: "Its checkpoints or scores cannot be read. `holdlight status` gives the cause."

      - alert: HoldlightRolloutWarning
        expr: holdlight_warning == 1 and ignoring (kind) holdlight_run_ended == 0
        labels: {severity: warning}
        annotations:
          summary: "The training rollouts of {{ $labels.run }} have a warning: {{ $labels.kind }}"
          description: "It changes no state. `holdlight status` describes it, and `holdlight why` says when it began."

      # The wait allows for a job that is preempted and launched again.
      - alert: HoldlightRunCutShort
        expr: holdlight_run_cut_short == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} ended without finishing"
          description: "`holdlight status` says what ended it. Launch it again, or `holdlight runs hide` it."

      # A run that only logs rollouts has no reads, and is left alone.
      - alert: HoldlightUnresolvedForLong
        expr: |
          last_over_time(holdlight_state{state="unresolved"}[15m]) == 1
          and ignoring (state) last_over_time(holdlight_run_ended[15m]) == 0
          and ignoring (state) last_over_time(holdlight_reads_total[15m]) > 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has been unresolved for two hours"
          description: "`holdlight status` gives the reason and what would resolve it."

      # Either a checkpoint is waiting and nothing is read, or training goes on and nothing comes to be read.
      - alert: HoldlightReadsStale
        expr: |
          (
            (holdlight_pending_checkpoints > 0 unless time() - holdlight_last_read_timestamp_seconds < 300)
            or (holdlight_read_lag_steps > 0 and time() - holdlight_last_read_timestamp_seconds > 6 * 3600)
          )
          and holdlight_run_ended == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Reads of {{ $labels.run }} have gone stale"
          description: "Its state describes an old checkpoint. Check the engine, and that the trainer still announces checkpoints."

      # The second half is for a run whose reads had already failed when it was first scraped.
      - alert: HoldlightReadsFailing
        expr: |
          (increase(holdlight_failed_reads_total[1h]) > 0 and increase(holdlight_reads_total[1h]) == 0)
          or (holdlight_failed_reads_total > 0 and holdlight_reads_total <= 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Reads of {{ $labels.run }} are failing"
          description: "`holdlight status` gives the cause."

      - alert: HoldlightFrozenSetLeaked
        expr: holdlight_leaked_cases > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has trained on {{ $value }} frozen cases"
          description: "They are left out of its evidence. `holdlight log sql 'FROM leaks'` lists them."

      - alert: HoldlightDuplicateSeeds
        expr: holdlight_duplicate == 1 and holdlight_run_ended == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is repeating another seed's run"
          description: "Round 1 was identical, so the seed had no effect. `holdlight status` names the likely causes."

      - alert: HoldlightFrozenSetWornOut
        expr: holdlight_frozen_worn_out == 1
        labels: {severity: warning}
        annotations:
          summary: "Frozen set {{ $labels.frozen_set }} needs replacing"
          description: "So many choices were made on its scores that luck can pass for a gain. `holdlight report` lists them."

  - name: holdlight-sidecar
    rules:
      - alert: HoldlightDown
        expr: up{job="holdlight"} == 0 or absent(up{job="holdlight"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A Holdlight sidecar is not answering"
          description: "Its trainers carry on unchecked, and spool their events until it is back."

      - alert: HoldlightCannotWrite
        expr: increase(holdlight_log_write_failures_total[10m]) > 0 or holdlight_disk_free_bytes < 2^30
        labels: {severity: critical}
        annotations:
          summary: "The sidecar at {{ $labels.instance }} cannot write its log, or soon will not"
          description: "No verdict is issued until it is on disk. Free space in the data folder, or lower --keep-gb."

      - alert: HoldlightEngineRestarting
        expr: increase(holdlight_engine_starts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The engine at {{ $labels.instance }} keeps restarting"
          description: "engine.log in the data folder has its output."

      - alert: HoldlightWebhookFailing
        expr: sum without (outcome) (increase(holdlight_webhook_messages_total{outcome!="delivered"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The sidecar at {{ $labels.instance }} gave up on a webhook message"
          description: "The sidecar's own messages give the cause."
