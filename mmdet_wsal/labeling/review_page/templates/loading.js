// Merges a saved answers file into the session. Whatever the edit history cannot decide, the reader does.

/** Return a key that ignores case, punctuation, word order and titles. Mirrors `normalize_reader_name` in Python. */
function normalizeName(name) {
  const words = name.normalize("NFKC").toLowerCase().split(/[\s.,;()]+/);
  return words.filter((word) => word && !nameTitles.includes(word)).sort().join(" ");
}

/** Convert one entry of an answers file to an annotation. Throws if it is not valid for this batch. */
function parseEntry(entry) {
  const { verdict, boxes = [], rejected = [], replaces = [] } = entry;
  const query = batch.queries.find(({ id }) => id === entry.query_id);
  const timestamp = Date.parse(entry.answered_at ?? entry.changed_at);
  const seconds = { verify: entry.verify_seconds ?? undefined, draw: entry.draw_seconds ?? undefined };
  const isValid =
    query &&
    timestamp &&
    [undefined, "rejected", ...VERDICTS].includes(verdict) &&
    boxes.every(({ box, label }) => box.filter(Number.isFinite).length === 4 && LABELS.includes(label)) &&
    Object.values(seconds).every((value) => value === undefined || Number.isFinite(value)) &&
    replaces.every(Date.parse) &&
    (query.suggestion || !rejected.length);
  if (!isValid) throw new TypeError(`invalid entry for query_id ${entry.query_id}`);
  const finalVerdict = verdict === "rejected" ? undefined : verdict;
  const isRejected = rejected.length > 0;
  return { boxes, verdict: finalVerdict, isRejected, seconds, at: timestamp, replaces: replaces.map(Date.parse) };
}

/** Return the file's annotations by query id. Throws if it is not valid for this batch. */
function parseAnnotations({ format_version, account = "", answers, drafts = [], withdrawn = [] }) {
  if (!(format_version <= answersHeader.format_version) || typeof account !== "string") {
    throw new TypeError("unsupported format_version, or account is not a string");
  }
  const annotations = {};
  for (const entry of withdrawn) {
    const { at, replaces } = parseEntry(entry);
    const boxes = session.getSuggestedBoxes(batch.queries.find(({ id }) => id === entry.query_id));
    annotations[entry.query_id] = { boxes, isWithdrawal: true, at: at + 1, replaces: [...replaces, at] };
  }
  // A rejected query with unaccepted boxes is both an answer and a draft. The draft has the boxes.
  for (const entry of [...answers, ...drafts]) annotations[entry.query_id] = parseEntry(entry);
  return annotations;
}

/** Return which version of a query's annotation to keep: "file", "browser", or "ask" if they are in conflict. */
function chooseVersion(query, loaded) {
  const current = session.record.sheets[query.id];
  if (!current || loaded.replaces.includes(current.at)) return "file";
  if (current.at === loaded.at || current.replaces.includes(loaded.at) || loaded.isWithdrawal) return "browser";
  if (session.getStatus(query) === "open") return "file";
  return isJsonEqual([current.verdict, current.boxes], [loaded.verdict, loaded.boxes]) ? "browser" : "ask";
}

const fileLoader = {
  pending: null, // {content, annotations} of the file that is being loaded

  openFile(text) {
    try {
      const content = { account: "", withdrawn: [], ...JSON.parse(text) };
      this.pending = { content, annotations: parseAnnotations(content) };
    } catch {
      transientMessage = "That file does not hold this batch's answers. Nothing was changed.";
      return;
    }
    const fileName = this.pending.content.account;
    const sessionName = session.record.name.trim();
    const isSameReader = sessionName
      ? normalizeName(sessionName) === normalizeName(fileName)
      : answersFile.isEmpty; // with no name and no work, there is nothing to mix up
    const conflicts = this.getLoadedQueries().filter((query) => this.getChoice(query) === "ask");
    if (isSameReader && !conflicts.length) return this.applyFile();
    $("load-reader").hidden = isSameReader;
    $("load-reader").firstElementChild.textContent =
      `That file is by ${fileName || "an unnamed reader"}, and the work here is by ${sessionName || "an unnamed reader"}.`;
    $("load-instructions").hidden = !conflicts.length;
    $("load-conflicts").replaceChildren(...conflicts.map((query) => this.createConflictRow(query)));
    $("load-form").reset();
    $("same-reader").required = !isSameReader;
    showDialog("load-dialog");
  },

  getLoadedQueries() {
    return batch.queries.filter((query) => query.id in this.pending.annotations);
  },

  getChoice(query) {
    return chooseVersion(query, this.pending.annotations[query.id]);
  },

  createConflictRow(query) {
    const createOption = (value, title, annotation) => {
      const radio = createElement("input", { type: "radio", name: query.id, value, required: true });
      const caption = `${title}: ${STATUS_NAMES[session.getStatus(query, annotation)]}`;
      return createElement("label", {}, radio, caption, createPreview(query, annotation.boxes));
    };
    return createElement(
      "fieldset",
      {},
      createElement("legend", {}, `Picture ${batch.queries.indexOf(query) + 1}`),
      createOption("browser", "Here", session.getAnnotation(query)),
      createOption("file", "In the file", this.pending.annotations[query.id]),
    );
  },

  /** Merge the pending file. `resolutions` maps the id of each query in conflict to "file" or "browser". */
  applyFile(resolutions = {}) {
    const { content, annotations } = this.pending;
    const counts = { file: 0, browser: 0 };
    for (const query of this.getLoadedQueries()) {
      const loaded = annotations[query.id];
      const current = session.getAnnotation(query);
      const choice = resolutions[query.id] ?? this.getChoice(query);
      counts[current.at === loaded.at ? "file" : choice] += 1;
      // The dataset keeps the later timestamp, so a version that overrules a later one needs a new timestamp.
      const savedAt = Date.parse(session.record.savedAnswers[query.id]?.answered_at);
      if (query.id in resolutions || (choice === "file" && savedAt > loaded.at)) {
        const replaces = [current, loaded].flatMap((version) => [...version.replaces, version.at]);
        const at = getNextTimestamp(Math.max(current.at, loaded.at));
        session.replaceAnnotation(query, { ...(choice === "file" ? loaded : current), replaces, at });
      } else if (choice === "file") {
        session.replaceAnnotation(query, loaded);
      }
    }
    session.markAnswersSaved([...content.withdrawn, ...content.answers]);
    const name = session.record.name.trim() || content.account;
    session.updateRecord({ name, index: session.findNextUnansweredIndex(0) ?? session.record.index });
    const isFileCurrent = Object.entries(answersFile.buildContent()).every(([key, value]) =>
      isJsonEqual(value, content[key]),
    );
    if (isFileCurrent) session.updateRecord({ filed: answersFile.buildContent() });
    transientMessage = `Pictures loaded: ${counts.file}.`;
    if (counts.browser) transientMessage += ` Kept as they are here: ${counts.browser}.`;
  },
};
