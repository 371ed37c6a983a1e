// Box geometry for drag operations. A box is [x1, y1, x2, y2], and all lengths are in image pixels.

const computeArea = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1);
/** Whether the pathology label is that of a whole clip or patient. */
const hasBagLabel = (query) => query.clip || query.label_scope === "patient";
const getImageSize = () => [session.currentQuery.width, session.currentQuery.height];

/** Clip `corners` to the image, round them to 0.1 px, and order them so that x1 <= x2 and y1 <= y2. */
function normalizeBox(corners) {
  const [xa, ya, xb, yb] = corners.map((value, i) => Math.round(clamp(value, 0, getImageSize()[i % 2]) * 10) / 10);
  return [Math.min(xa, xb), Math.min(ya, yb), Math.max(xa, xb), Math.max(ya, yb)];
}

/** Whether the intersection exceeds half of the smaller box's area. */
function isSameLesion(first, second) {
  const computeOverlap = (axis) =>
    Math.max(0, Math.min(first[axis + 2], second[axis + 2]) - Math.max(first[axis], second[axis]));
  return computeOverlap(0) * computeOverlap(1) > 0.5 * Math.min(computeArea(first), computeArea(second));
}

/**
 * Hit-test `point`: return {index, area, edges} for the smallest box within `tolerance` of it, or undefined.
 * `edges` has one value per axis: -1 for the low edge, 1 for the high edge, and 0 for the interior.
 * A suggested box has no interior handle: dragging inside an oversized suggestion draws a tighter box.
 */
function findHandle(boxes, point, tolerance) {
  const findEdge = (box, axis) => {
    const low = box[axis];
    const high = box[axis + 2];
    const position = point[axis];
    const innerTolerance = Math.min(tolerance, (high - low) / 4); // leaves a small box an interior to drag
    if (position < low - tolerance || position > high + tolerance) return null;
    return position < low + innerTolerance ? -1 : position > high - innerTolerance ? 1 : 0;
  };
  return boxes
    .map(({ box }, index) => ({ index, area: computeArea(box), edges: [findEdge(box, 0), findEdge(box, 1)] }))
    .filter(({ index, edges }) => !edges.includes(null) && (edges.some(Boolean) || !boxes[index].suggested))
    .sort((first, second) => first.area - second.area)[0];
}

/** Return the index of the smallest of `boxes` that contains `point`, or undefined. */
function findBoxIndex(boxes, point) {
  return findHandle(boxes.map(({ box }) => ({ box })), point, 0)?.index;
}

/** Return `boxes` with the handle's edges shifted by `offset`. An interior handle translates the whole box. */
function moveOrResizeBox(boxes, { index, edges }, offset) {
  const { box, label } = boxes[index];
  const clampOffset = (axis) => clamp(offset[axis], -box[axis], getImageSize()[axis] - box[axis + 2]);
  const corners = edges.some(Boolean)
    ? box.map((value, i) => value + (edges[i % 2] === (i < 2 ? -1 : 1) ? offset[i % 2] : 0))
    : box.map((value, i) => value + clampOffset(i % 2));
  return boxes.map((entry, i) => (i === index ? { box: normalizeBox(corners), label } : entry));
}

/** Return `boxes` with a new one appended. Unless `keepOverlapping`, it replaces those on the same lesion. */
function appendBox(boxes, corners, keepOverlapping) {
  const box = normalizeBox(corners);
  const replaced = keepOverlapping ? [] : boxes.filter((entry) => isSameLesion(entry.box, box));
  // The pathology label is that of the most severe lesion, so it need not apply to a second box or to a bag's image.
  const defaultLabel = boxes.length || hasBagLabel(session.currentQuery) ? null : session.currentQuery.pathology;
  const label = batch.classes.length === 1 ? batch.classes[0] : replaced.length ? replaced[0].label : defaultLabel;
  return [...boxes.filter((entry) => !replaced.includes(entry)), { box, label }];
}
