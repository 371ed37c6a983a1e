// Renders the image and its boxes, with zoom, pan, brightness and contrast. Boxes are in image pixels.

const SLIDER_IDS = ["zoom", "brightness", "contrast"];
const STAGE_MARGIN = [16, 30]; // x and y, in screen pixels; fits the caption of a box at the image's top edge
const SCALE_BAR_LENGTHS_MM = [50, 20, 10, 5, 2, 1];
const MAX_SCALE_BAR_PIXELS = 160;
const CLOSE_UP = { boxFraction: 0.35, maxZoom: 3 }; // the box's longer side, as a fraction of the stage's shorter side

const $ = (id) => document.getElementById(id);
const isDialogOpen = () => document.querySelector("dialog[open]") !== null;
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const getLabelColor = (label) => classColors[batch.classes.indexOf(label)] ?? "#ffffff";

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Return a small, static rendering of a query's whole image with `boxes`. */
function createPreview(query, boxes) {
  const outlines = boxes.map(({ box, label }) => {
    const [x1, y1, x2, y2] = box.map((value, i) => (100 * value) / (i % 2 ? query.height : query.width));
    const outline = createElement("div", { className: "box" }, createElement("span", {}, label ?? "class not known"));
    outline.style.cssText = `left:${x1}%; top:${y1}%; width:${x2 - x1}%; height:${y2 - y1}%`;
    outline.style.setProperty("--color", getLabelColor(label));
    return outline;
  });
  const image = createElement("img", { alt: "", src: images[batch.queries.indexOf(query)].source });
  return createElement("div", { className: "preview" }, image, ...outlines);
}

const viewer = {
  answerDelayMs: 500, // how long an image is displayed before it can be answered; longer than a double click
  isAnswerEnabled: false,
  zoom: 1,
  pan: [0, 0],
  brightness: 1,
  contrast: 1,
  scale: 1, // screen pixels per image pixel
  areBoxesHidden: false,
  isFullView: false, // the editing tools are open for a query that needs verification
  frameStep: 0, // steps from the queried frame to the displayed one, among the frames that the page has
  selectedIndex: 0,
  previewBoxes: null, // displayed instead of the annotation's boxes during a drag
  onchange() {},

  get isImageLoaded() {
    return $("image").complete && $("image").naturalWidth > 0;
  },

  get fitScale() {
    const { width, height } = session.currentQuery;
    const { clientWidth, clientHeight } = $("stage");
    return Math.min((clientWidth - 2 * STAGE_MARGIN[0]) / width, (clientHeight - 2 * STAGE_MARGIN[1]) / height);
  },

  /** The indices of the queried frame and its neighbors, in order. */
  get frameIndices() {
    return [session.currentQuery.frame, ...Object.keys(this.image.neighbors).map(Number)].sort((a, b) => a - b);
  },

  get displayedFrame() {
    return this.frameIndices[this.frameIndices.indexOf(session.currentQuery.frame) + this.frameStep];
  },

  loadImage(image) {
    Object.assign(this, { image, selectedIndex: 0, isFullView: false, isAnswerEnabled: false });
    this.resetView();
    clearTimeout(this.answerTimer);
    $("image").src = image.source;
  },

  resetView() {
    Object.assign(this, { zoom: 1, pan: [0, 0], brightness: 1, contrast: 1, areBoxesHidden: false, frameStep: 0 });
  },

  /** Enlarge `box`, and center it as far as possible without panning past the image's edges. */
  zoomToBox([x1, y1, x2, y2]) {
    const stageSize = [$("stage").clientWidth, $("stage").clientHeight];
    const scale = (CLOSE_UP.boxFraction * Math.min(...stageSize)) / Math.max(x2 - x1, y2 - y1);
    this.zoom = clamp(scale / this.fitScale, 1, CLOSE_UP.maxZoom);
    this.pan = [(x1 + x2) / 2, (y1 + y2) / 2].map((center, axis) => {
      const extent = getImageSize()[axis];
      const maxOffset = Math.max(0, (extent * this.zoom * this.fitScale - stageSize[axis]) / 2 + STAGE_MARGIN[axis]);
      return clamp((extent / 2 - center) * this.zoom * this.fitScale, -maxOffset, maxOffset);
    });
  },

  setFrameStep(step) {
    const position = this.frameIndices.indexOf(session.currentQuery.frame);
    this.frameStep = clamp(step, -position, this.frameIndices.length - 1 - position);
  },

  /** Whether the queried frame is displayed, with every one of `boxes` entirely on the stage. */
  isShowingBoxes(boxes) {
    const { left, top, right, bottom } = $("stage").getBoundingClientRect();
    const [minX, minY] = this.toImagePoint([left, top]);
    const [maxX, maxY] = this.toImagePoint([right, bottom]);
    const isOnStage = ({ box: [x1, y1, x2, y2] }) => x1 >= minX && y1 >= minY && x2 <= maxX && y2 <= maxY;
    return !this.frameStep && boxes.every((box) => !this.areBoxesHidden && isOnStage(box));
  },

  /** Disable answering for `answerDelayMs`. Called when an image loads, and when a dialog opens or closes. */
  restartAnswerDelay() {
    this.isAnswerEnabled = false;
    clearTimeout(this.answerTimer);
    this.answerTimer = setTimeout(() => {
      this.isAnswerEnabled = this.isImageLoaded && !isDialogOpen();
      this.onchange();
    }, this.answerDelayMs);
    this.onchange();
  },

  /** Set the property named `sliderId`, clamped to that slider's range. */
  setSliderValue(sliderId, value) {
    this[sliderId] = clamp(value, Number($(sliderId).min), Number($(sliderId).max));
  },

  panBy(offset) {
    this.pan = this.pan.map((value, axis) => value + offset[axis]);
  },

  /** Zoom about `point`, in client coordinates, or about the stage's center if it is omitted. */
  zoomBy(factor, point) {
    const { left, top, width, height } = $("stage").getBoundingClientRect();
    const anchor = point ? [point[0] - left - width / 2, point[1] - top - height / 2] : [0, 0];
    const previousZoom = this.zoom;
    this.setSliderValue("zoom", previousZoom * factor);
    this.pan = this.pan.map((offset, axis) => anchor[axis] + ((offset - anchor[axis]) * this.zoom) / previousZoom);
  },

  /** Convert a point from client coordinates to image pixels. */
  toImagePoint([x, y]) {
    const { left, top } = $("image-container").getBoundingClientRect();
    return [(x - left) / this.scale, (y - top) / this.scale];
  },

  renderStage() {
    const { width, height } = session.currentQuery;
    const { clientWidth, clientHeight } = $("stage");
    this.scale = this.zoom * this.fitScale;
    const displaySize = [width * this.scale, height * this.scale];
    this.pan = this.pan.map((offset, axis) => clamp(offset, -displaySize[axis] / 2, displaySize[axis] / 2));
    Object.assign($("image-container").style, {
      left: `${(clientWidth - displaySize[0]) / 2 + this.pan[0]}px`,
      top: `${(clientHeight - displaySize[1]) / 2 + this.pan[1]}px`,
      width: `${displaySize[0]}px`,
      height: `${displaySize[1]}px`,
      visibility: this.isImageLoaded ? "visible" : "hidden",
    });
    $("image").style.filter = $("neighbor").style.filter = this.buildCssFilter();
    $("neighbor").hidden = !this.frameStep;
    const neighborSource = this.image.neighbors[this.displayedFrame];
    if (neighborSource && $("neighbor").getAttribute("src") !== neighborSource) $("neighbor").src = neighborSource;
    for (const sliderId of SLIDER_IDS) $(sliderId).value = this[sliderId];
    this.renderBoxes();
    this.renderScaleBar();
  },

  renderBoxes() {
    const boxes = this.previewBoxes ?? session.getAnnotation().boxes;
    const elements = boxes.map(({ box, label, suggested }, index) => {
      const name = label === null ? "class not known" : suggested ? `${label}?` : label;
      const element = this.createBoxElement(box, label, `${name}${this.formatSize(box)}`);
      element.append(...Array.from({ length: 4 }, () => createElement("i"))); // corner handles
      element.classList.toggle("suggested", Boolean(suggested));
      element.classList.toggle("selected", index === this.selectedIndex && !this.previewBoxes);
      return element;
    });
    for (const [index, { box, label }] of (this.previewBoxes ? [] : session.getAlternatives()).entries()) {
      const element = this.createBoxElement(box, label, `option ${index + 1}`);
      element.classList.add("alternative");
      elements.push(element);
    }
    $("boxes").replaceChildren(...(this.areBoxesHidden && !this.previewBoxes ? [] : elements));
  },

  renderScaleBar() {
    const { mmPerPixel } = this.image;
    $("scale-bar").hidden = !mmPerPixel;
    if (!mmPerPixel) return;
    const pixelsPerMm = this.scale / mmPerPixel;
    const lengthMm = SCALE_BAR_LENGTHS_MM.find((length) => length * pixelsPerMm <= MAX_SCALE_BAR_PIXELS) ?? 1;
    $("scale-bar").style.width = `${lengthMm * pixelsPerMm}px`;
    $("scale-bar").textContent = `${lengthMm} mm`;
  },

  formatSize([x1, y1, x2, y2]) {
    const { mmPerPixel } = this.image;
    return mmPerPixel ? ` ${Math.round((x2 - x1) * mmPerPixel)} × ${Math.round((y2 - y1) * mmPerPixel)} mm` : "";
  },

  /** CSS contrast() pivots at intensity 0.5, which turns a dark image black. These filters pivot at its median. */
  buildCssFilter() {
    const cssContrast = 1 + 2 * Math.min(this.image.medianIntensity, 0.5) * (this.contrast - 1);
    return `brightness(${(this.brightness * this.contrast) / cssContrast}) contrast(${cssContrast})`;
  },

  createBoxElement(box, label, caption) {
    const element = createElement("div", { className: "box" }, createElement("span", {}, caption));
    const [x1, y1, x2, y2] = box.map((value) => value * this.scale);
    element.style.cssText = `left:${x1}px; top:${y1}px; width:${x2 - x1}px; height:${y2 - y1}px`;
    element.style.setProperty("--color", getLabelColor(label));
    return element;
  },
};

$("image").onload = $("image").onerror = () => viewer.restartAnswerDelay();
