// Renders the header, thumbnails, side panel and save dialog from the session.

const STATUS_NAMES = {
  lesion: "Mass",
  "no-lesion": "No mass",
  unknown: "Don't know",
  rejected: "To draw",
  draft: "Not accepted",
  open: "",
};
const LABELS = [...batch.classes, null];
let displayedQuery = null;
let wasVerifying = false;
let transientMessage = ""; // replaces the hint until the reader's next action

const isVerifying = () => session.needsVerification() && !viewer.isFullView;
const hasUnclassifiedBox = (query) => session.getAnnotation(query).boxes.some((box) => box.label === null);

function getHintText() {
  const { boxes, verdict } = session.getAnnotation();
  if ($("image").complete && !viewer.isImageLoaded) return "This picture is missing. Unzip or copy the whole folder.";
  if (verdict) return `Answered: ${STATUS_NAMES[verdict].toLowerCase()}. If you change a box, accept it again.`;
  if (isVerifying()) return "Does the dashed box fit the mass, with no other mass in the picture?";
  if (session.getAlternatives().length) return "Click a dotted box if one fits. If not, drag a box around each mass.";
  if (!boxes.length) return "Drag a box around each mass, or answer that there is none.";
  if (session.getStatus() === "open") return "Accept the dashed box, pull its edges, or drag a better one.";
  if (boxes.some((box) => box.suggested)) return "Not accepted yet. If a dashed box is wrong, select and delete it.";
  return "Not accepted yet. Check the class, box any other mass, then accept.";
}

function getStorageStatusText() {
  if (!answersFile.isEmpty && !answersFile.hasUnsavedChanges) return `In a file, as ${session.record.name}`;
  if (!session.isStorageAvailable) return "This browser can't keep your work. Save often.";
  if (answersFile.isEmpty) return "";
  return session.pendingWriteCount ? "Storing…" : "Kept in this browser; not yet in a file";
}

/** Compare the most severe box with the pathology label. `batch.classes` is ordered by increasing severity. */
function contradictsPathology(query) {
  const { boxes, verdict } = session.getAnnotation(query);
  if (query.pathology === null || hasBagLabel(query) || verdict === "unknown") return false;
  const maxSeverity = Math.max(...boxes.map((box) => batch.classes.indexOf(box.label)));
  const pathologySeverity = batch.classes.indexOf(query.pathology);
  const areAllClassified = boxes.every((box) => box.label !== null);
  return maxSeverity > pathologySeverity || (maxSeverity < pathologySeverity && areAllClassified);
}

function renderPage() {
  timer.recordInterval();
  if (displayedQuery !== session.currentQuery) {
    displayedQuery = session.currentQuery;
    wasVerifying = false;
    gestures.cancelDrag();
    viewer.loadImage(images[session.record.index]);
    $("thumbnails").children[session.record.index].scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  document.body.dataset.mode = isVerifying() ? "verify" : "draw";
  if (isVerifying() && !wasVerifying) {
    viewer.zoomToBox(displayedQuery.suggestion.box);
    $("overview").replaceChildren(createPreview(displayedQuery, session.getSuggestedBoxes()));
  }
  wasVerifying = isVerifying();
  viewer.selectedIndex = clamp(viewer.selectedIndex, 0, Math.max(0, session.getAnnotation().boxes.length - 1));
  renderView();
  renderQueryControls();
  renderFrameControls();
  renderProgress();
  renderSaveDialog();
}

/** Render what depends on zoom and pan. */
function renderView() {
  viewer.renderStage();
  const { boxes } = session.getAnnotation();
  const acceptText = boxes.length > 1 ? `Accept ${boxes.length} boxes` : "Accept the box";
  const text = viewer.isShowingBoxes(boxes) ? acceptText : "Bring into view";
  if ($("accept").firstChild.textContent !== text) $("accept").firstChild.textContent = text;
}

function renderFrameControls() {
  const { clip, frame, frames } = session.currentQuery;
  $("clip").textContent = !clip
    ? ""
    : viewer.frameStep
      ? `Frame ${viewer.displayedFrame + 1}. You answer for frame ${frame + 1}.`
      : `Frame ${frame + 1} of ${frames}. Answer for it alone.`;
  const position = viewer.frameIndices.indexOf(frame);
  Object.assign($("frame-step"), { min: -position, max: viewer.frameIndices.length - 1 - position });
  $("frame-step").value = viewer.frameStep;
  $("frame-step").parentElement.hidden = viewer.frameIndices.length === 1;
}

function renderQueryControls() {
  const query = session.currentQuery;
  const { boxes } = session.getAnnotation();
  $("position").textContent = `Picture ${session.record.index + 1} of ${batch.queries.length}`;
  $("position").title = query.id;
  const scope = query.label_scope === "patient" ? " of the patient" : query.clip ? " of the clip" : "";
  $("pathology").replaceChildren(`Pathology${scope}: `, createElement("b", {}, query.pathology ?? "not known"));
  $("pathology").style.setProperty("--color", query.pathology === null ? "" : getLabelColor(query.pathology));
  $("hint").textContent = transientMessage || getHintText();
  $("hint").dataset.status = transientMessage ? "draft" : session.getStatus();
  $("answer-buttons").disabled = !viewer.isAnswerEnabled;
  $("accept").disabled = $("delete-box").disabled = !boxes.length;
  $("next-suggestion").disabled = getNextSuggestion() === undefined;
  $("next-suggestion").firstChild.textContent = query.alternatives.length ? "Next suggestion" : "Restore suggestion";
  $("undo").disabled = $("close-and-undo").disabled = !session.record.history.length;
  $("hide-boxes").setAttribute("aria-pressed", viewer.areBoxesHidden);
  LABELS.forEach((label, index) => {
    $("classes").children[index].setAttribute("aria-pressed", boxes[viewer.selectedIndex]?.label === label);
  });
}

function renderProgress() {
  batch.queries.forEach((query, index) => {
    const thumbnail = $("thumbnails").children[index];
    const status = session.getStatus(query);
    thumbnail.setAttribute("aria-current", index === session.record.index);
    thumbnail.dataset.status = status;
    const caption = `${index + 1} ${STATUS_NAMES[status]}`;
    // Replacing the text node of a pressed button would cancel its click event.
    if (thumbnail.lastChild.textContent !== caption) thumbnail.lastChild.textContent = caption;
  });
  const answerCount = session.getAnsweredQueries().length;
  const draftCount = session.getQueriesByStatus("draft").length;
  const verifyCount = batch.queries.filter((query) => session.needsVerification(query)).length;
  const unclassifiedCount = session.getQueriesByStatus("lesion").filter(hasUnclassifiedBox).length;
  const seconds = Object.values(session.record.sheets).flatMap((annotation) => Object.values(annotation.seconds ?? {}));
  const minutes = Math.floor(seconds.reduce((total, value = 0) => total + value, 0) / 60);
  const counts = [
    `${answerCount} of ${batch.queries.length} answered`,
    verifyCount && `${verifyCount} to check`,
    draftCount && `${draftCount} not accepted`,
    unclassifiedCount && `${unclassifiedCount} without a class`,
    batch.minutes && `${minutes} of ${batch.minutes} min`,
  ];
  $("progress").value = answerCount;
  $("answer-count").textContent = counts.filter(Boolean).join(", ");
  $("storage-status").textContent = getStorageStatusText();
  $("storage-status").classList.toggle("warning", !session.isStorageAvailable);
  $("clear-session").disabled = answersFile.isEmpty && !session.record.name;
  $("save").classList.toggle("primary", answersFile.hasUnsavedChanges);
}

function renderSaveDialog() {
  const unansweredCount = session.getQueriesByStatus("open", "draft", "rejected").length;
  $("save-heading").textContent = unansweredCount
    ? `Pictures still to answer: ${unansweredCount}`
    : "Every picture is answered";
  const formatCount = (verdict) => `${STATUS_NAMES[verdict]}: ${session.getQueriesByStatus(verdict).length}.`;
  $("summary").textContent = VERDICTS.map(formatCount).join(" ");
  renderQueryNumbers($("drafts"), session.getQueriesByStatus("draft"));
  renderQueryNumbers($("pathology-conflicts"), session.getAnsweredQueries().filter(contradictsPathology));
  renderQueryNumbers($("unclassified"), session.getQueriesByStatus("lesion").filter(hasUnclassifiedBox));
  const withdrawnIds = answersFile.buildContent().withdrawn.map((answer) => answer.query_id);
  renderQueryNumbers($("withdrawn"), batch.queries.filter((query) => withdrawnIds.includes(query.id)));
  if ($("reader-name").value !== session.record.name) $("reader-name").value = session.record.name;
  const isDownloadCurrent = isJsonEqual(answersFile.downloadedContent, answersFile.buildContent());
  $("download-prompt").classList.toggle("visible", isDownloadCurrent);
  $("download-prompt").querySelector("b").textContent = answersFile.fileName;
}

/** List the 1-based positions of `queries` in `paragraph`, which is hidden if there are none. */
function renderQueryNumbers(paragraph, queries) {
  paragraph.hidden = !queries.length;
  paragraph.querySelector("b").textContent = queries.map((query) => batch.queries.indexOf(query) + 1).join(", ");
}
