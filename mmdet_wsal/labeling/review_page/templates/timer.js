// Measures the time that the reader spends on each query, separately for verifying and drawing.

const MAX_IDLE_SECONDS = 30; // a longer gap between inputs is an interruption, and counts as this much

const timer = {
  unassignedSeconds: {}, // {verify, draw} by query id; moved into the annotation by its next edit
  interval: null, // {queryId, phase, startTime}, or null while paused

  /** Add the time since the last call to the query that was displayed then, and start a new interval. */
  recordInterval() {
    const now = performance.now();
    if (this.interval) {
      const { queryId, phase, startTime } = this.interval;
      const seconds = (this.unassignedSeconds[queryId] ??= {});
      seconds[phase] = (seconds[phase] ?? 0) + Math.min((now - startTime) / 1000, MAX_IDLE_SECONDS);
    }
    const phase = session.needsVerification() ? "verify" : "draw";
    const isPaused = document.hidden || isDialogOpen();
    this.interval = isPaused ? null : { queryId: session.currentQuery.id, phase, startTime: now };
  },

  /** Return `seconds` plus the query's unassigned time, which is reset. */
  collectSeconds(queryId, seconds = {}) {
    this.recordInterval();
    const total = { ...seconds };
    for (const [phase, value] of Object.entries(this.unassignedSeconds[queryId] ?? {})) {
      if (value >= 0.1) total[phase] = Math.round(((total[phase] ?? 0) + value) * 10) / 10;
    }
    delete this.unassignedSeconds[queryId];
    return total;
  },
};
