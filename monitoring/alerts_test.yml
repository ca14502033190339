# promtool test rules monitoring/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a hold fires at once, outlasts a restart, and ends when it is lifted
    interval: 1m
    input_series:
      - {series: 'holdlight_state{run="a", state="hold"}', values: '0 1 1 stale _x6 1 0'}
      - {series: 'holdlight_state{run="b", state="clear"}', values: '1x11'}
    alert_rule_test:
      - {eval_time: 0m, alertname: HoldlightHold}
      - eval_time: 1m
        alertname: HoldlightHold
        exp_alerts: &hold
          - exp_labels: {run: a, state: hold, severity: warning}
            exp_annotations:
              summary: "a is on hold: its frozen score fell"
              description: "Do not ship this checkpoint. Runs often recover; `holdlight status` says what would make it a stop."
      - {eval_time: 9m, alertname: HoldlightHold, exp_alerts: *hold}
      - {eval_time: 11m, alertname: HoldlightHold}

  - name: only a stop pages, and it outlasts a restart
    interval: 1m
    input_series:
      - {series: 'holdlight_state{run="dipped", state="hold"}', values: '1x5'}
      - {series: 'holdlight_stop{run="dipped"}', values: '0x5'}
      - {series: 'holdlight_stop{run="collapsed"}', values: '0 1 stale _x3'}
      - {series: 'up{job="holdlight"}', values: '1x5'}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{severity="critical"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="HoldlightStop", run="collapsed"}', value: 1}]

  - name: a run that stays not guarded pages, unless it has ended
    interval: 1m
    input_series:
      - {series: 'holdlight_unguarded{run="refused"}', values: '1x20'}
      - {series: 'holdlight_run_ended{run="refused"}', values: '0x20'}
      - {series: 'holdlight_unguarded{run="hiccup"}', values: '1x5 0x14'}
      - {series: 'holdlight_run_ended{run="hiccup"}', values: '0x20'}
      - {series: 'holdlight_unguarded{run="over"}', values: '1x20'}
      - {series: 'holdlight_run_ended{run="over"}', values: '1x20'}
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="HoldlightNotGuarded", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{run="refused"}', value: 1}]

  - name: a warning fires while its run is live, and a run that was cut short fires unless it comes back
    interval: 1m
    input_series:
      - {series: 'holdlight_warning{run="live", kind="repetition"}', values: '1x40'}
      - {series: 'holdlight_run_ended{run="live"}', values: '0x40'}
      - {series: 'holdlight_run_cut_short{run="live"}', values: '1x20 0x19'}
      - {series: 'holdlight_warning{run="dead", kind="repetition"}', values: '1x40'}
      - {series: 'holdlight_run_ended{run="dead"}', values: '1x40'}
      - {series: 'holdlight_run_cut_short{run="dead"}', values: '1x40'}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{severity="warning", alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="HoldlightRolloutWarning", run="live"}', value: 1}
          - {labels: '{alertname="HoldlightRunCutShort", run="dead"}', value: 1}

  - name: only a live run with reads is unresolved for long
    interval: 1m
    input_series:
      - {series: 'holdlight_state{run="stuck", state="unresolved"}', values: '1x130'}
      - {series: 'holdlight_run_ended{run="stuck"}', values: '0x130'}
      - {series: 'holdlight_reads_total{run="stuck"}', values: '5x130'}
      - {series: 'holdlight_state{run="cleared-once", state="unresolved"}', values: '1x60 0 1x69'}
      - {series: 'holdlight_run_ended{run="cleared-once"}', values: '0x130'}
      - {series: 'holdlight_reads_total{run="cleared-once"}', values: '5x130'}
      - {series: 'holdlight_state{run="ended", state="unresolved"}', values: '1x130'}
      - {series: 'holdlight_run_ended{run="ended"}', values: '1x130'}
      - {series: 'holdlight_reads_total{run="ended"}', values: '5x130'}
      - {series: 'holdlight_state{run="rollouts-only", state="unresolved"}', values: '1x130'}
      - {series: 'holdlight_run_ended{run="rollouts-only"}', values: '0x130'}
      - {series: 'holdlight_reads_total{run="rollouts-only"}', values: '0x130'}
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="HoldlightUnresolvedForLong", alertstate="firing"})
        eval_time: 119m
        exp_samples: []
      - expr: count by (run) (ALERTS{alertname="HoldlightUnresolvedForLong", alertstate="firing"})
        eval_time: 125m
        exp_samples: [{labels: '{run="stuck"}', value: 1}]

  - name: reads are stale when a checkpoint waits or none comes, but not when they keep up
    interval: 1m
    input_series:
      - {series: 'holdlight_pending_checkpoints{run="never-read"}', values: '1x400'}
      - {series: 'holdlight_run_ended{run="never-read"}', values: '0x400'}
      - {series: 'holdlight_pending_checkpoints{run="busy"}', values: '1x400'}
      - {series: 'holdlight_last_read_timestamp_seconds{run="busy"}', values: '0+60x400'}
      - {series: 'holdlight_run_ended{run="busy"}', values: '0x400'}
      - {series: 'holdlight_read_lag_steps{run="no-checkpoints"}', values: '0+1x400'}
      - {series: 'holdlight_last_read_timestamp_seconds{run="no-checkpoints"}', values: '0x400'}
      - {series: 'holdlight_run_ended{run="no-checkpoints"}', values: '0x400'}
      - {series: 'holdlight_pending_checkpoints{run="ended"}', values: '1x400'}
      - {series: 'holdlight_run_ended{run="ended"}', values: '1x400'}
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="HoldlightReadsStale", alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count by (run) (ALERTS{alertname="HoldlightReadsStale", alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{run="never-read"}', value: 1}]
      - expr: count by (run) (ALERTS{alertname="HoldlightReadsStale", alertstate="firing"})
        eval_time: 395m
        exp_samples: [{labels: '{run="never-read"}', value: 1}, {labels: '{run="no-checkpoints"}', value: 1}]

  - name: failures fire unless reads succeed beside them
    interval: 1m
    input_series:
      - {series: 'holdlight_failed_reads_total{run="broken"}', values: '0+1x20'}
      - {series: 'holdlight_reads_total{run="broken"}', values: '9x20'}
      - {series: 'holdlight_failed_reads_total{run="from-the-start"}', values: '1x20'}
      - {series: 'holdlight_reads_total{run="from-the-start"}', values: '1x20'}
      - {series: 'holdlight_failed_reads_total{run="one-blip"}', values: '0 1x19'}
      - {series: 'holdlight_reads_total{run="one-blip"}', values: '5+1x20'}
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="HoldlightReadsFailing", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{run="broken"}', value: 1}, {labels: '{run="from-the-start"}', value: 1}]

  - name: duplicates while they run, and a worn set
    interval: 1m
    input_series:
      - {series: 'holdlight_duplicate{run="live"}', values: '0 1'}
      - {series: 'holdlight_run_ended{run="live"}', values: '0 0'}
      - {series: 'holdlight_duplicate{run="over"}', values: '1 1'}
      - {series: 'holdlight_run_ended{run="over"}', values: '0 1'}
      - {series: 'holdlight_frozen_worn_out{frozen_set="worn"}', values: '0 1'}
      - {series: 'holdlight_frozen_worn_out{frozen_set="fresh"}', values: '0 0'}
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="HoldlightDuplicateSeeds", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{labels: '{run="live"}', value: 1}]
      - expr: count by (frozen_set) (ALERTS{alertname="HoldlightFrozenSetWornOut", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{labels: '{frozen_set="worn"}', value: 1}]

  - name: a leak
    interval: 1m
    input_series:
      - {series: 'holdlight_leaked_cases{run="a"}', values: '0 3'}
      - {series: 'holdlight_leaked_cases{run="b"}', values: '0 0'}
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="HoldlightFrozenSetLeaked", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{labels: '{run="a"}', value: 1}]

  - name: a sidecar is down after two minutes, and a quick restart is not
    interval: 1m
    input_series:
      - {series: 'up{job="holdlight", instance="dead"}', values: '1 0x5'}
      - {series: 'up{job="holdlight", instance="restarted"}', values: '1 0 1x4'}
      - {series: 'up{job="other", instance="other"}', values: '0x6'}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="HoldlightDown", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="HoldlightDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="dead"}', value: 1}]

  - name: having no target at all counts as down
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: '1x5'}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="HoldlightDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{job="holdlight"}', value: 1}]

  - name: the sidecar's health
    interval: 1m
    input_series:
      - {series: 'holdlight_log_write_failures_total{instance="failed"}', values: '0 0 1 1'}
      - {series: 'holdlight_disk_free_bytes{instance="full"}', values: '1000x3'}
      - {series: 'holdlight_disk_free_bytes{instance="fine"}', values: '50000000000x3'}
      - {series: 'holdlight_engine_starts_total{instance="looping"}', values: '1+1x3'}
      - {series: 'holdlight_engine_starts_total{instance="fine"}', values: '1x3'}
      - {series: 'holdlight_webhook_messages_total{instance="unheard", outcome="failed"}', values: '0 0 1 1'}
      - {series: 'holdlight_webhook_messages_total{instance="fine", outcome="delivered"}', values: '0+1x3'}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="HoldlightCannotWrite", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="failed"}', value: 1}, {labels: '{instance="full"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="HoldlightEngineRestarting", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="looping"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="HoldlightWebhookFailing", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="unheard"}', value: 1}]
