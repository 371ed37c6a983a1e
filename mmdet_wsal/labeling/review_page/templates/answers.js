// Serializes and downloads the answers file.

const formatTimestamp = (timestamp) => new Date(timestamp).toISOString();

/** Return the fields that answers and drafts have in common. JSON.stringify omits those that are undefined. */
function serializeAnnotation(query) {
  const { boxes, isRejected, seconds, replaces } = session.getAnnotation(query);
  return {
    boxes,
    rejected: isRejected ? [query.suggestion.box] : undefined,
    verify_seconds: seconds.verify,
    draw_seconds: seconds.draw,
    replaces: replaces.length ? replaces.map(formatTimestamp) : undefined,
  };
}

const answersFile = {
  downloadedContent: null, // content of the last download, which the browser may have blocked

  get fileName() {
    const nameTokens = session.record.name.match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];
    return `${["answers", batch.batch, batchCode, ...nameTokens].join("-")}.json`;
  },

  get isEmpty() {
    const areAllOpen = session.getQueriesByStatus("open").length === batch.queries.length;
    return areAllOpen && !Object.keys(session.record.savedAnswers).length;
  },

  /** Whether the annotations or the reader's name differ from the last file that is known to exist. */
  get hasUnsavedChanges() {
    return !this.isEmpty && !isJsonEqual(this.buildContent(), session.record.filed);
  },

  buildContent() {
    const content = { ...answersHeader, account: session.record.name.trim(), answers: [], drafts: [], withdrawn: [] };
    for (const query of batch.queries) {
      const { verdict, isRejected, at } = session.getAnnotation(query);
      const savedAnswer = session.record.savedAnswers[query.id];
      if (verdict || isRejected) {
        const answer = { query_id: query.id, verdict: verdict ?? "rejected", answered_at: formatTimestamp(at) };
        content.answers.push({ ...answer, ...serializeAnnotation(query), ...(verdict ? {} : { boxes: [] }) });
      } else if (savedAnswer) {
        content.withdrawn.push(savedAnswer);
      }
      if (session.getStatus(query) === "draft") {
        content.drafts.push({ query_id: query.id, changed_at: formatTimestamp(at), ...serializeAnnotation(query) });
      }
    }
    return content;
  },

  startDownload() {
    this.downloadedContent = this.buildContent();
    session.markAnswersSaved(this.downloadedContent.answers);
    session.updateRecord({});
    const blob = new Blob([JSON.stringify(this.downloadedContent, null, 1)], { type: "application/json" });
    createElement("a", { href: URL.createObjectURL(blob), download: this.fileName }).click();
  },

  /** Browsers do not report the outcome of a download, so the reader confirms it. */
  markDownloadSaved() {
    session.updateRecord({ filed: this.downloadedContent });
  },
};
