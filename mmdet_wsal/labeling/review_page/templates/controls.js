// User actions, their button and keyboard bindings, and page initialization.

const DOUBLE_CLICK_MS = 500;

function selectQuery(index) {
  session.updateRecord({ index: clamp(index, 0, batch.queries.length - 1) });
}

/** Make the browser's Back button close a dialog or the full view, instead of leaving the page. */
function pushHistoryEntry() {
  if (history.state !== "overlay") history.pushState("overlay", "");
}

function closeOverlay() {
  if (isDialogOpen()) document.querySelector("dialog[open]").close();
  else viewer.isFullView = false;
}

function showDialog(dialogId) {
  pushHistoryEntry();
  $(dialogId).showModal();
  viewer.restartAnswerDelay();
}

function showSaveDialog() {
  if (answersFile.isEmpty) {
    transientMessage = "No picture is answered yet.";
    return;
  }
  showDialog("save-dialog");
  $("reader-name").select();
}

function showFullView() {
  if (!isVerifying()) return;
  pushHistoryEntry();
  viewer.isFullView = true;
  viewer.resetView();
}

/** Return whether the reader can have seen the image and `boxes`. If not, say so, and bring them into view. */
function ensureSeen(boxes) {
  if (!viewer.isAnswerEnabled) {
    // For example, the second press of a double press, which must not answer the next query.
    if (viewer.isImageLoaded) transientMessage = "Too quick: this picture is not answered yet.";
    return false;
  }
  if (viewer.isShowingBoxes(boxes)) return true;
  viewer.resetView();
  viewer.restartAnswerDelay();
  transientMessage = "Not answered yet: something was out of view. Look, and answer again.";
  return false;
}

/** Store an answer or a rejection, and go to the next query. Drawing starts with the most valuable one. */
function commitAndAdvance(boxes, verdict, isRejected) {
  const wasVerification = session.needsVerification();
  session.editAnnotation(boxes, verdict, isRejected);
  const isVerificationDone = wasVerification && !batch.queries.some((query) => session.needsVerification(query));
  const nextIndex = session.findNextUnansweredIndex(isVerificationDone ? 0 : session.record.index + 1);
  if (nextIndex === undefined) return showSaveDialog();
  viewer.resetView();
  selectQuery(nextIndex);
  if (isVerificationDone) showDialog("draw-dialog");
}

function submitAnswer(verdict) {
  const boxes = verdict === "lesion" ? session.getAnnotation().boxes.map(({ box, label }) => ({ box, label })) : [];
  if (ensureSeen(boxes)) commitAndAdvance(boxes, verdict);
}

function acceptBoxes() {
  if (session.getAnnotation().boxes.length) submitAnswer("lesion");
  else transientMessage = "Drag a box around the mass, or press N if there is none.";
}

function rejectSuggestion() {
  if (session.needsVerification() && ensureSeen(session.getSuggestedBoxes())) commitAndAdvance([], undefined, true);
}

function submitNoMass() {
  // During verification, a reader could press N to mean "no, this box is wrong".
  if (isVerifying()) transientMessage = "Press X if the box is wrong. If there is no mass, open the full view with F.";
  else submitAnswer("no-lesion");
}

function setSelectedLabel(label) {
  const { boxes } = session.getAnnotation();
  if (!boxes.length) {
    transientMessage = "Drag a box around the mass first.";
    return;
  }
  const selected = boxes[viewer.selectedIndex];
  if (label === selected.label) return;
  session.editAnnotation(boxes.map((entry) => (entry === selected ? { box: entry.box, label } : entry)));
}

function deleteSelectedBox() {
  const { boxes } = session.getAnnotation();
  if (boxes.length) session.editAnnotation(boxes.filter((_, index) => index !== viewer.selectedIndex));
}

/** Return the suggestion after the displayed one, cycling through the alternatives and the first. */
function getNextSuggestion() {
  const { suggestion, alternatives } = session.currentQuery;
  const suggestions = [...alternatives, suggestion].filter(Boolean);
  const displayed = session.getAnnotation().boxes.find((box) => box.suggested);
  const index = suggestions.findIndex(({ box }) => isJsonEqual(box, displayed?.box));
  return suggestions.length === 1 && index === 0 ? undefined : suggestions[(index + 1) % suggestions.length];
}

/** Replace the displayed suggestion, and any drawn box on the same lesion, with `suggestion`. */
function adoptSuggestion(suggestion) {
  if (!suggestion) return;
  const { boxes } = session.getAnnotation();
  const otherBoxes = boxes.filter(({ box, suggested }) => !suggested && !isSameLesion(box, suggestion.box));
  session.editAnnotation([{ ...suggestion, suggested: true }, ...otherBoxes]);
  viewer.areBoxesHidden = false;
}

/** Wrap a button's `action`, so that the second click of a double click is ignored. */
function ignoreDoubleClick(action) {
  let lastClickTime = -Infinity;
  return (event) => {
    const isSecondClick = event.detail && event.timeStamp - lastClickTime < DOUBLE_CLICK_MS;
    if (isSecondClick) return;
    lastClickTime = event.timeStamp;
    action();
  };
}

function closeDialogAndUndo() {
  $("save-dialog").close();
  session.undoEdit();
}

function confirmDownload() {
  answersFile.markDownloadSaved();
  $("save-dialog").close();
}

async function clearSession() {
  const warning = answersFile.hasUnsavedChanges
    ? "Some of it is in no file, and will be lost."
    : "Saved files stay as they are.";
  if (!confirm(`Clear this batch's work from this browser? ${warning}`)) return;
  await session.clearRecord();
  location.reload();
}

const actionsByButtonId = {
  accept: acceptBoxes,
  reject: rejectSuggestion,
  "no-mass": submitNoMass,
  unknown: () => submitAnswer("unknown"),
  undo: ignoreDoubleClick(() => session.undoEdit()),
  "delete-box": ignoreDoubleClick(deleteSelectedBox),
  "next-suggestion": () => adoptSuggestion(getNextSuggestion()),
  "full-view": showFullView,
  previous: () => selectQuery(session.record.index - 1),
  next: () => selectQuery(session.record.index + 1),
  "hide-boxes": () => (viewer.areBoxesHidden = !viewer.areBoxesHidden),
  "reset-view": () => viewer.resetView(),
  help: () => showDialog("help-dialog"),
  load: () => $("file-input").click(),
  save: showSaveDialog,
  "close-save-dialog": closeOverlay,
  "cancel-load": closeOverlay,
  "close-and-undo": closeDialogAndUndo,
  "confirm-download": confirmDownload,
  "clear-session": clearSession,
};

// createButtons() adds a digit key per class.
const actionsByKey = {
  enter: acceptBoxes,
  x: rejectSuggestion,
  n: submitNoMass,
  i: actionsByButtonId.unknown,
  z: () => session.undoEdit(),
  f: showFullView,
  a: actionsByButtonId["next-suggestion"],
  ",": () => viewer.setFrameStep(viewer.frameStep - 1),
  ".": () => viewer.setFrameStep(viewer.frameStep + 1),
  delete: deleteSelectedBox,
  backspace: deleteSelectedBox,
  arrowleft: actionsByButtonId.previous,
  arrowright: actionsByButtonId.next,
  h: actionsByButtonId["hide-boxes"],
  r: actionsByButtonId["reset-view"],
  s: showSaveDialog,
  escape: () => gestures.cancelDrag(),
  "?": actionsByButtonId.help,
  "+": () => viewer.zoomBy(1.25),
  "=": () => viewer.zoomBy(1.25),
  "-": () => viewer.zoomBy(0.8),
  " ": () => $("stage").classList.add("panning"),
};

function runAction(action) {
  transientMessage = "";
  action();
  renderPage();
}

function bindButton(button, action) {
  button.onclick = (event) => {
    // Drop the focus after a pointer click, so that Enter accepts the boxes instead of activating this button again.
    if (event.detail) button.blur();
    runAction(() => action(event));
  };
  return button;
}

/** Return the key of `actionsByKey` that `event` triggers, or null. */
function getBoundKey(event) {
  // Fall back to the physical key for layouts that have no Latin letters, or need Shift for digits.
  const logicalKey = event.key.toLowerCase();
  const physicalKey = event.code.replace(/^(Key|Digit)/, "").toLowerCase();
  const key = logicalKey in actionsByKey || /^[a-z]$/.test(logicalKey) ? logicalKey : physicalKey;
  const isBrowserShortcut = event.altKey || ((event.ctrlKey || event.metaKey) && !["z", "s"].includes(key));
  return key in actionsByKey && !isBrowserShortcut ? key : null;
}

function handleKeyDown(event) {
  if (isDialogOpen()) {
    // No shortcut acts under a dialog. A key that is still held from the last answer must not type or submit either.
    if (event.repeat && (event.key.length === 1 || event.key === "Enter")) event.preventDefault();
    return;
  }
  const key = getBoundKey(event);
  if (!key || (gestures.drag && key !== "escape")) return;
  if (event.target.matches("button:not(dialog *)") && ["enter", " "].includes(key)) return;
  if (event.target.matches("[type=range]") && key.startsWith("arrow")) return;
  event.preventDefault();
  // Only navigation and zoom auto-repeat: a held key must not answer several queries.
  if (!event.repeat || key.startsWith("arrow") || "+=-,.".includes(key)) runAction(actionsByKey[key]);
}

function createButtons() {
  LABELS.forEach((label, index) => {
    const applyLabel = () => setSelectedLabel(label);
    const button = createElement("button", {}, createElement("span", {}, label ?? "Not known"));
    button.style.setProperty("--color", getLabelColor(label));
    const digit = label === null ? 0 : index + 1;
    if (digit <= 9) {
      actionsByKey[digit] = applyLabel;
      button.append(createElement("kbd", {}, digit));
    }
    $("classes").append(bindButton(button, applyLabel));
  });
  images.forEach(({ source }, index) => {
    const image = createElement("img", { loading: "lazy", alt: "", src: source });
    const button = createElement("button", { tabIndex: -1 }, image, createElement("span"));
    bindButton(button, () => {
      selectQuery(index);
      $("stage").focus();
    });
    $("thumbnails").append(button);
  });
}

function addEventListeners() {
  for (const [buttonId, action] of Object.entries(actionsByButtonId)) bindButton($(buttonId), action);
  for (const sliderId of SLIDER_IDS) {
    $(sliderId).oninput = ({ target }) => {
      if (sliderId === "zoom") viewer.zoomBy(target.valueAsNumber / viewer.zoom);
      else viewer.setSliderValue(sliderId, target.valueAsNumber);
      renderView();
    };
    $(sliderId).onpointerup = ({ target }) => target.blur();
  }
  $("reader-name").oninput = ({ target }) => runAction(() => session.updateRecord({ name: target.value }));
  $("save-dialog").onsubmit = (event) => {
    event.preventDefault();
    runAction(() => answersFile.startDownload());
  };
  $("load-form").onsubmit = ({ target }) =>
    runAction(() => fileLoader.applyFile(Object.fromEntries(new FormData(target))));
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.onclose = () => {
      // The dialog returns the focus to the button that opened it, which would then take Enter.
      if (!isDialogOpen()) $("stage").focus();
      viewer.restartAnswerDelay();
    };
  }
  $("frame-step").oninput = ({ target }) => runAction(() => viewer.setFrameStep(target.valueAsNumber));
  $("frame-step").onpointerup = ({ target }) => target.blur();
  $("file-input").onchange = async ({ target }) => {
    const text = await target.files[0].text();
    target.value = "";
    runAction(() => fileLoader.openFile(text));
  };
  $("stage").addEventListener("pointerdown", () => (transientMessage = ""));
  session.onchange = viewer.onchange = renderPage;
  new ResizeObserver(() => renderView()).observe($("stage"));
  addEventListener("keydown", handleKeyDown);
  addEventListener("popstate", () => runAction(closeOverlay));
  for (const type of ["pointerdown", "wheel", "visibilitychange"]) addEventListener(type, () => timer.recordInterval());
  for (const type of ["keyup", "blur"]) addEventListener(type, () => $("stage").classList.remove("panning"));
  addEventListener("beforeunload", (event) => answersFile.hasUnsavedChanges && event.preventDefault());
  addEventListener("focus", () => session.syncStorage()); // another tab may have changed the stored record
}

session.syncStorage().then(() => {
  createButtons();
  addEventListeners();
  renderPage();
  if (answersFile.isEmpty) showDialog("help-dialog");
});
