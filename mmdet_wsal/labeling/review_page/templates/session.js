// The review session: one annotation per query, and the undo history.
//
// The session record is stored in IndexedDB, so its keys are a stored format:
//   at            modification time, in ms since the epoch
//   clearedAt     when the session was last cleared; a tab with an earlier value discards its copy
//   index         index of the current query
//   name          the reader's name
//   sheets        annotations by query id
//   history       undo stack of [query index, previous annotation]
//   filed         content of the last answers file that is known to exist
//   savedAnswers  by query id, the latest answer in any file; listed as withdrawn once it is undone
//
// An annotation has:
//   boxes         [{box, label, suggested}]; a null label is an unknown class
//   verdict       one of VERDICTS, or undefined while the query is unanswered
//   isRejected    whether the reader rejected the query's suggestion
//   seconds       {verify, draw}, cumulative over all edits
//   at, replaces  the timestamp of this version, and those of the versions that it was edited from
//   storedAt      when this browser adopted the version; orders the writes of several tabs

const VERDICTS = ["lesion", "no-lesion", "unknown"];
const MAX_UNDO_STEPS = 500;

const isJsonEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);
// Merging is last-write-wins, so timestamps must increase even if the system clock does not.
const getNextTimestamp = (previous = 0) => Math.max(Date.now(), previous + 1);
const createEmptyRecord = () => ({
  at: 0,
  clearedAt: 0,
  index: 0,
  name: batch.reader,
  sheets: {},
  history: [],
  filed: null,
  savedAnswers: {},
});

const session = {
  record: createEmptyRecord(),
  pendingWriteCount: 0,
  isStorageAvailable: true,
  onchange() {},

  get currentQuery() {
    return batch.queries[this.record.index];
  },

  getSuggestedBoxes(query = this.currentQuery) {
    return query.suggestion ? [{ ...query.suggestion, suggested: true }] : [];
  },

  getAnnotation(query = this.currentQuery) {
    return this.record.sheets[query.id] ?? { boxes: this.getSuggestedBoxes(query) };
  },

  /** Return the verdict, "rejected" if nothing is drawn after a rejection, "draft" for unaccepted edits, or "open". */
  getStatus(query = this.currentQuery, { boxes, verdict, isRejected } = this.getAnnotation(query)) {
    if (verdict) return verdict;
    if (isRejected) return boxes.length ? "draft" : "rejected";
    return isJsonEqual(boxes, this.getSuggestedBoxes(query)) ? "open" : "draft";
  },

  needsVerification(query = this.currentQuery) {
    return query.question === "verify" && this.getStatus(query) === "open";
  },

  /** Return the model's next-best boxes, which are offered while the current query has no box and no answer. */
  getAlternatives() {
    const { boxes, verdict } = this.getAnnotation();
    return boxes.length || verdict ? [] : this.currentQuery.alternatives;
  },

  getQueriesByStatus(...statuses) {
    return batch.queries.filter((query) => statuses.includes(this.getStatus(query)));
  },

  getAnsweredQueries() {
    return this.getQueriesByStatus(...VERDICTS);
  },

  /** Search from `startIndex`, wrapping around. Verification comes first. Returns undefined if all are answered. */
  findNextUnansweredIndex(startIndex) {
    const indices = batch.queries.map((_, offset) => (startIndex + offset) % batch.queries.length);
    const unanswered = indices.filter((index) => !this.getAnnotation(batch.queries[index]).verdict);
    return unanswered.find((index) => this.needsVerification(batch.queries[index])) ?? unanswered[0];
  },

  /** Replace the current query's annotation, as one undo step. Omitting `verdict` makes the query unanswered. */
  editAnnotation(boxes, verdict, isRejected = this.getAnnotation().isRejected) {
    const { index, history } = this.record;
    this.record.history = [...history, [index, this.getAnnotation()]].slice(-MAX_UNDO_STEPS);
    this.setAnnotation(index, { boxes, verdict, isRejected });
  },

  undoEdit() {
    if (this.record.history.length) this.setAnnotation(...this.record.history.pop());
  },

  setAnnotation(index, { boxes, verdict, isRejected }) {
    const query = batch.queries[index];
    const previous = this.getAnnotation(query);
    const seconds = timer.collectSeconds(query.id, previous.seconds);
    const replaces = previous.at ? [...previous.replaces, previous.at] : [];
    const at = getNextTimestamp(previous.at);
    const storedAt = getNextTimestamp(previous.storedAt);
    this.record.sheets[query.id] = { boxes, verdict, isRejected, seconds, at, replaces, storedAt };
    this.updateRecord({ index });
  },

  /** Adopt an annotation from a file. The query's undo steps predate it, and are dropped. */
  replaceAnnotation(query, annotation) {
    this.record.sheets[query.id] = { ...annotation, storedAt: getNextTimestamp(this.getAnnotation(query).storedAt) };
    this.record.history = this.record.history.filter(([index]) => batch.queries[index] !== query);
  },

  /** Record that a file contains the answer entries `answers`, so the dataset may too. */
  markAnswersSaved(answers) {
    for (const answer of answers) {
      const savedAt = Date.parse(this.record.savedAnswers[answer.query_id]?.answered_at);
      if (!(savedAt > Date.parse(answer.answered_at))) this.record.savedAnswers[answer.query_id] = answer;
    }
  },

  /** Merge another tab's record into this one, annotation by annotation. */
  mergeRecord(storedRecord) {
    if (storedRecord.clearedAt > this.record.clearedAt) this.record = storedRecord;
    if (storedRecord.clearedAt !== this.record.clearedAt) return;
    const { sheets, savedAnswers } = this.record;
    for (const [queryId, annotation] of Object.entries(storedRecord.sheets)) {
      if (annotation.storedAt > (sheets[queryId]?.storedAt ?? 0)) sheets[queryId] = annotation;
    }
    this.markAnswersSaved(Object.values(storedRecord.savedAnswers));
    if (storedRecord.at > this.record.at) this.record = { ...storedRecord, sheets, savedAnswers };
  },

  updateRecord(fields) {
    Object.assign(this.record, fields, { at: getNextTimestamp(this.record.at) });
    this.syncStorage();
  },

  /** Merge the stored record into this one and write it back, so that two tabs keep each other's answers. */
  async syncStorage() {
    this.pendingWriteCount += 1;
    try {
      await storage.updateRecord((storedRecord = this.record) => {
        this.mergeRecord(storedRecord);
        return this.record;
      });
      this.isStorageAvailable = true;
    } catch {
      this.isStorageAvailable = false;
    }
    this.pendingWriteCount -= 1;
    this.onchange();
  },

  async clearRecord() {
    this.record = { ...createEmptyRecord(), name: "", clearedAt: getNextTimestamp(this.record.clearedAt) };
    await this.syncStorage();
  },
};
