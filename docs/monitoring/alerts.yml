groups:
  - name: memwatch
    rules:
      - alert: MemwatchLeak
        expr: memwatch_findings{kind="leak"} > 0
        for: 15m
        annotations:
          summary: Memory is growing with no plateau. /memory has the rate, and /census names the holder.
      - alert: MemwatchBudgetRunsOut
        expr: >
          sum by (instance, role, rank, device) (deriv(memwatch_memory_bytes{owner="unattributed"}[1h])) * 6 * 3600
          > clamp_min(sum by (instance, role, rank, device) (memwatch_memory_budget_bytes - memwatch_memory_total_bytes), 67108864)
        for: 30m
        annotations:
          summary: At this rate, unattributed memory takes the rest of rank {{ $labels.rank }}'s budget within six hours.
      - alert: MemwatchOutOfMemory
        expr: increase(memwatch_out_of_memory_total[10m]) > 0
        annotations:
          summary: An allocation failed on rank {{ $labels.rank }}. /memory has its cause and remedy.
      - alert: MemwatchOverBudget
        expr: delta(memwatch_findings{kind="over_budget"}[10m]) > 0
        annotations:
          summary: A process has passed its budget, or an owner has passed its plan. /memory has the details.
      - alert: MemwatchWrongDevice
        expr: memwatch_findings{kind="wrong_device"} > 0
        annotations:
          summary: A process holds memory on a GPU that is not its own.
      - alert: MemwatchRankSilent
        expr: memwatch_process_up == 0
        for: 90s
        annotations:
          summary: Rank {{ $labels.rank }} has stopped answering.
      - alert: MemwatchKvNearlyFull
        expr: >
          sum by (instance, rank) (memwatch_kv_pages{state="active"}) / sum by (instance, rank) (memwatch_kv_pages) > 0.95
        for: 10m
        annotations:
          summary: Running requests hold nearly all of rank {{ $labels.rank }}'s KV, so others wait or are preempted.
