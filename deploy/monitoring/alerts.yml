# Prometheus rules for controllers that are scraped as the job `muster`, one cluster to a job.
# Each alert has a runbook under its own name in docs/monitoring.md.
groups:
  - name: muster
    rules:
      - alert: MusterNoLeader
        expr: sum by (job) (muster_is_leader) == 0 or absent(muster_is_leader)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No controller leads, so no job is taken or started"}
      - alert: MusterLeaderStuck
        expr: muster_leader_stuck_seconds > 30
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} leads, but its loop is stuck"}
      - alert: MusterJobSetAside
        expr: muster_jobs_set_aside > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps a job from the scheduler"}
      - alert: MusterControllerDown
        expr: up{job="muster"} == 0 or muster_controllers_answering < muster_voters
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is down, or cannot reach every other controller"}
      - alert: MusterControllerBehind
        expr: muster_log_applied_index < on (job) group_left () max by (job) (muster_log_applied_index offset 2m)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is over two minutes behind the leader"}
      - alert: MusterFrequentElections
        expr: max by (job) (changes(muster_term[30m])) > 5
        labels: {severity: warning}
        annotations: {summary: "The lead has changed {{ $value }} times in half an hour"}
      - alert: MusterDiskFilling
        expr: muster_disk_free_bytes < 2^30 or predict_linear(muster_disk_free_bytes[6h], 86400) < 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is short of room for its log, or will be within a day"}
      - alert: MusterDiskFull
        expr: muster_disk_on_reserve == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The disk of {{ $labels.instance }} is full but for its reserve"}
      - alert: MusterSlowDisk
        expr: rate(muster_log_sync_seconds_total[5m]) / rate(muster_log_syncs_total[5m]) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A write on {{ $labels.instance }} takes {{ $value | humanizeDuration }}"}
      - alert: MusterClockSkew
        expr: abs(muster_clock_offset_seconds) > 5
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The clocks of {{ $labels.instance }} and {{ $labels.peer }} differ"}
      - alert: MusterCertificateExpiring
        expr: >-
          muster_certificate_expiry_timestamp_seconds - time() < muster_certificate_lifetime_seconds / 4
          or muster_node_certificate_expiry_timestamp_seconds - time() < muster_certificate_lifetime_seconds / 4
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A certificate has not been renewed"}
      - alert: MusterNodesLost
        expr: sum by (job) (muster_nodes{state=~"down|silent"}) / sum by (job) (muster_nodes) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of the nodes are down or silent"}
      - alert: MusterWitnessSeesFork
        expr: muster_witness_sees_fork == 1
        labels: {severity: critical}
        annotations: {summary: "The witness {{ $labels.url }} has cosigned a history that the log does not extend"}
      - alert: MusterWitnessSilent
        expr: muster_witness_cosigns == 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The witness {{ $labels.url }} does not cosign"}
      - alert: MusterUpgradeUnfinished
        expr: max by (job) (muster_known_format) > max by (job) (muster_format)
        for: 14d
        labels: {severity: info}
        annotations: {summary: "The log is still in an earlier release's format"}
