// Mouse, pen, touch and wheel input on the stage. Boxes are committed on release, so any drag can be cancelled.

// In screen pixels: the hit-test tolerance for an edge, and the longest movement that still counts as a click.
const TOUCH_THRESHOLDS = { hitTolerance: 24, dragThreshold: 10 };
const MOUSE_THRESHOLDS = { hitTolerance: 8, dragThreshold: 5 };
const HANDLE_CURSORS = ["nwse-resize", "ns-resize", "nesw-resize", "ew-resize", "move"];

const getClientPoint = (event) => [event.clientX, event.clientY];
const getThresholds = (event) => (event.pointerType === "touch" ? TOUCH_THRESHOLDS : MOUSE_THRESHOLDS);
const subtractPoints = (first, second) => [first[0] - second[0], first[1] - second[1]];

const gestures = {
  activePointers: new Map(), // last client point of each pressed pointer, by pointerId
  drag: null,
  scroll: { lastEventTime: -Infinity, isMouseWheel: false },

  findHandleAt(event) {
    if (event.shiftKey || viewer.areBoxesHidden) return undefined;
    const point = viewer.toImagePoint(getClientPoint(event));
    return findHandle(session.getAnnotation().boxes, point, getThresholds(event).hitTolerance / viewer.scale);
  },

  handlePointerDown(event) {
    if (!viewer.isImageLoaded) return;
    if (!this.activePointers.size) {
      const isPanning = event.button === 1 || $("stage").classList.contains("panning");
      this.drag = {
        mode: event.button === 2 ? "window-level" : isPanning ? "pan" : "box",
        startEvent: event,
        startPoint: viewer.toImagePoint(getClientPoint(event)),
        handle: this.findHandleAt(event),
      };
    } else if (event.pointerType === "touch" && this.drag.startEvent.pointerType === "touch") {
      this.cancelDrag();
      this.drag.mode = "pinch";
    } else {
      return; // palm rejection: ignore a second pointer during a pen or mouse drag
    }
    this.activePointers.set(event.pointerId, getClientPoint(event));
    $("stage").setPointerCapture(event.pointerId);
  },

  handlePointerMove(event) {
    if (!this.activePointers.has(event.pointerId)) return this.updateCursor(event);
    const previousPinch = this.measurePinch();
    const offset = subtractPoints(getClientPoint(event), this.activePointers.get(event.pointerId));
    this.activePointers.set(event.pointerId, getClientPoint(event));
    if (this.drag.mode === "pinch") {
      const pinch = this.measurePinch();
      viewer.panBy(subtractPoints(pinch.center, previousPinch.center));
      if (previousPinch.distance && pinch.distance) viewer.zoomBy(pinch.distance / previousPinch.distance, pinch.center);
    } else if (this.drag.mode === "pan") {
      viewer.panBy(offset);
    } else if (this.drag.mode === "window-level") {
      viewer.setSliderValue("contrast", viewer.contrast + offset[0] / 300);
      viewer.setSliderValue("brightness", viewer.brightness - offset[1] / 300);
    } else if (this.drag.mode === "box") {
      this.updatePreviewBoxes(event);
    }
    renderView();
  },

  /** Return the midpoint of the first two active pointers and the distance between them. */
  measurePinch() {
    const [first, second = first] = this.activePointers.values();
    return {
      center: [(first[0] + second[0]) / 2, (first[1] + second[1]) / 2],
      distance: Math.hypot(...subtractPoints(first, second)),
    };
  },

  updatePreviewBoxes(event) {
    const { startEvent, startPoint, handle } = this.drag;
    const distance = Math.hypot(...subtractPoints(getClientPoint(event), getClientPoint(startEvent)));
    if (!viewer.previewBoxes && distance <= getThresholds(event).dragThreshold) return;
    viewer.setFrameStep(0); // boxes belong to the queried frame
    const { boxes } = session.getAnnotation();
    const endPoint = viewer.toImagePoint(getClientPoint(event));
    viewer.previewBoxes = handle
      ? moveOrResizeBox(boxes, handle, subtractPoints(endPoint, startPoint))
      : appendBox(boxes, [...startPoint, ...endPoint], startEvent.shiftKey);
  },

  updateCursor(event) {
    const edges = this.findHandleAt(event)?.edges;
    // Opposite edges, and opposite corners, map to the same cursor.
    $("stage").style.cursor = edges ? HANDLE_CURSORS[4 - Math.abs(edges[0] + 3 * edges[1])] : "";
  },

  handlePointerUp(event) {
    if (!this.activePointers.delete(event.pointerId) || this.activePointers.size) return;
    const { mode, handle, startPoint } = this.drag;
    const boxes = viewer.previewBoxes;
    this.drag = null;
    viewer.previewBoxes = null;
    if (mode === "box" && !boxes) this.handleClick(handle, startPoint);
    if (boxes) {
      const index = handle?.index ?? boxes.length - 1;
      const [x1, y1, x2, y2] = boxes[index].box;
      const minSideLength = Math.max(2, getThresholds(event).dragThreshold / viewer.scale);
      if (Math.min(x2 - x1, y2 - y1) >= minSideLength) {
        session.editAnnotation(boxes);
        Object.assign(viewer, { selectedIndex: index, areBoxesHidden: false });
      }
    }
    viewer.onchange();
  },

  /** Select the box at `point`, or adopt the alternative there. */
  handleClick(handle, point) {
    if (viewer.areBoxesHidden) return;
    viewer.selectedIndex = handle?.index ?? findBoxIndex(session.getAnnotation().boxes, point) ?? viewer.selectedIndex;
    const alternatives = session.getAlternatives();
    adoptSuggestion(alternatives[findBoxIndex(alternatives, point)]);
  },

  /** Discard the preview, and ignore the pointer until it is released. */
  cancelDrag() {
    if (this.drag) this.drag.mode = "cancelled";
    viewer.previewBoxes = null;
  },

  /** Zoom on a mouse wheel or a trackpad pinch, which sets ctrlKey. Pan on a two-finger trackpad scroll. */
  handleWheel(event) {
    event.preventDefault();
    const pixelsPerUnit = event.deltaMode ? 33 : 1;
    const dx = event.deltaX * pixelsPerUnit;
    const dy = event.deltaY * pixelsPerUnit;
    // Wheel events do not identify the device, so classify each scroll sequence by its first event:
    // a mouse wheel starts with a whole vertical notch, and a trackpad with a few pixels.
    if (event.timeStamp - this.scroll.lastEventTime > 200) this.scroll.isMouseWheel = !dx && Math.abs(dy) >= 50;
    this.scroll.lastEventTime = event.timeStamp;
    const isZoom = event.ctrlKey || this.scroll.isMouseWheel;
    if (isZoom) viewer.zoomBy(Math.exp(-clamp(dy, -20, 20) / 100), getClientPoint(event));
    else viewer.panBy([-dx, -dy]);
    renderView();
  },
};

$("stage").onpointerdown = (event) => gestures.handlePointerDown(event);
$("stage").onpointermove = (event) => gestures.handlePointerMove(event);
$("stage").onpointerup = (event) => gestures.handlePointerUp(event);
// The operating system can cancel a pointer, for example on a swipe from the screen's edge.
$("stage").onpointercancel = $("stage").onlostpointercapture = (event) => {
  if (gestures.activePointers.has(event.pointerId)) gestures.cancelDrag();
  gestures.handlePointerUp(event);
};
$("stage").oncontextmenu = (event) => event.preventDefault();
$("stage").addEventListener("wheel", (event) => gestures.handleWheel(event), { passive: false });
// Despite touch-action: none, Chromium treats a fast drag as a fling, and consumes the next tap to stop it.
$("stage").addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
