(() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const colors = new Map(data.colors);
  const BOX_SOURCES = { given: "imported", reader: "a reader's", verified: "verified", "double-prediction": "pseudo" };
  const TRAINING_OVERLAPS = { image: "The model trained on it", patient: "The model trained on its patient" };
  const STORAGE_KEY = `inspection:${location.pathname}`;
  const images = data.images.map((image) => ({ boxes: [], ...image }));
  const imagesById = new Map(images.map((image) => [image.id, image]));
  const selectImages = (only) => (only ? data.filters[only].map((id) => imagesById.get(id)) : images);

  // For each filter, the values that an image matches.
  const facets = {
    split: (image) => [image.split],
    label: (image) => [image.label, ...image.boxes.map(([, label]) => label)],
    source: (image) => (image.boxes.length ? image.boxes.map(([, , source]) => BOX_SOURCES[source]) : ["no boxes"]),
    directory: (image) => [image.name.slice(0, image.name.indexOf("/") + 1) || "./"],
  };

  function createElement(tag, className, ...children) {
    const element = Object.assign(document.createElement(tag), { className });
    element.append(...children.filter(Boolean));
    return element;
  }

  function createSvgElement(tag, attributes, ...children) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children);
    return element;
  }

  function renderThumbnail(image, predictedBoxes, predictedClass) {
    const [width, height] = image.shape;
    const createRect = ([x, y, width, height], attributes) => createSvgElement("rect", { x, y, width, height, ...attributes });
    const root = createSvgElement("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": image.name });
    if (image.file) {
      root.append(
        createSvgElement("image", { href: `${data.directory}/${image.file}`, width, height, preserveAspectRatio: "none" }),
        ...image.boxes.map(([box, label, source]) =>
          createRect(box, { class: `lesion ${source}`, color: colors.get(label) ?? "white" }),
        ),
        ...predictedBoxes.map(([box]) => createRect(box, { class: predictedClass })),
      );
    }
    return root;
  }

  function renderFigure(image, only = "") {
    const [score, reason, trainingOverlap, predictedBoxes = []] = image.issue ?? [];
    const createLine = (text, className = "") => text && createElement("small", className, text);
    const lightboxOnly = "lightbox-only";
    const nameStart = image.name.lastIndexOf("/") + 1;
    const showsIssues = /errors|scored/.test(only);
    const caption = createElement(
      "figcaption",
      "",
      createElement("b", "", image.label),
      ` · ${image.split}`,
      only.startsWith("near-duplicates") && ` · group ${image.group}`,
      createLine(image.name.slice(0, nameStart), lightboxOnly),
      createLine([image.name.slice(nameStart), image.frame].filter(Boolean).join(", ")),
      createLine(image.problem && (image.file ? "Its ultrasound region doesn't fit" : "Unreadable"), "warning"),
      createLine(image.problem, lightboxOnly),
      createLine(!showsIssues && image.conflict && `A conflict: ${image.conflict}`, "warning"),
      createLine(reason && `Score ${score.toFixed(2)}. ${reason}`, showsIssues ? "reason" : `reason ${lightboxOnly}`),
      createLine(image.remedy, `remedy ${lightboxOnly}`),
      createLine(TRAINING_OVERLAPS[trainingOverlap], showsIssues ? "" : lightboxOnly),
      createLine(`${image.size} pixels`, lightboxOnly),
      createLine(image.labelSource && `Label source: ${image.labelSource}`, lightboxOnly),
      createLine(image.boxFiles && `Box source: ${image.boxFiles.join(", ")}`, lightboxOnly),
      ...image.boxes.map(([, label, source, mm]) =>
        createLine(`Box: ${[label, BOX_SOURCES[source], mm].filter(Boolean).join(", ")}`, lightboxOnly),
      ),
      ...predictedBoxes.map(([, label]) => createLine(`Predicted (white, dotted): ${label}`, lightboxOnly)),
    );
    const thumbnail = renderThumbnail(image, predictedBoxes, showsIssues ? "predicted" : `predicted ${lightboxOnly}`);
    const element = createElement("figure", "", thumbnail, caption);
    element.dataset.lightbox = "";
    Object.assign(element, { tabIndex: 0, title: image.name });
    return element;
  }

  function renderGallery(container, visible, only) {
    container?.replaceChildren(...visible.map((image) => renderFigure(image, only)));
  }

  const section = document.getElementById("images");
  const form = section.querySelector("form");
  const gallery = section.querySelector(".thumbnails");
  const [counter, pageSize, previous, page, next] = section.querySelector(".pager").children;
  let matching = images;
  let start = 0;

  function showPage(requested) {
    const size = Number(pageSize.value);
    const pages = Math.max(1, Math.ceil(matching.length / size));
    const number = Math.min(Math.max(Math.trunc(requested) || 1, 1), pages);
    start = (number - 1) * size;
    const visible = matching.slice(start, start + size);
    const [first, last, total] = [start + 1, start + visible.length, matching.length].map((n) => n.toLocaleString("en"));
    counter.value = visible.length ? `${first} to ${last} of ${total}` : "No image matches these filters";
    Object.assign(page, { max: pages, value: number });
    previous.disabled = number === 1;
    next.disabled = number === pages;
    renderGallery(gallery, visible, form.elements.only.value);
    const state = { filters: Object.fromEntries(new FormData(form)), pageSize: size, page: number };
    accessStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify(state)));
  }

  // A browser may deny storage to a local file. The filters then reset on a reload.
  function accessStorage(operation) {
    try {
      return operation(sessionStorage);
    } catch {
      return null;
    }
  }

  function applyFilters(pageNumber = 1) {
    const { text, only, ...selections } = Object.fromEntries(new FormData(form));
    const activeFilters = Object.entries(selections).filter(([, value]) => value);
    matching = selectImages(only).filter(
      (image) =>
        image.name.toLowerCase().includes(text.trim().toLowerCase()) &&
        activeFilters.every(([name, value]) => facets[name](image).includes(value)),
    );
    showPage(pageNumber);
  }

  function setFilters(values) {
    form.reset();
    for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
  }

  const addOptions = (name, values) =>
    form.elements[name].append(new Option("all", ""), ...values.map((value) => new Option(value, value)));
  for (const [name, facet] of Object.entries(facets)) {
    const values = [...new Set(images.flatMap(facet))].sort();
    // Omit very long option lists, such as one directory per patient; the text search covers those.
    addOptions(name, values.length > 1000 ? [] : values);
  }
  addOptions("only", Object.keys(data.filters).filter((name) => data.filters[name].length));

  form.addEventListener("input", () => applyFilters());
  form.addEventListener("submit", (event) => event.preventDefault());
  pageSize.addEventListener("change", () => showPage(1));
  page.addEventListener("change", () => showPage(page.valueAsNumber));
  previous.addEventListener("click", () => showPage(page.valueAsNumber - 1));
  next.addEventListener("click", () => showPage(page.valueAsNumber + 1));
  gallery.lightboxPager = {
    getOffset: () => start,
    getTotal: () => matching.length,
    turnPage: (step) => showPage(page.valueAsNumber + step),
  };
  for (const link of document.querySelectorAll("button.link")) {
    link.addEventListener("click", () => {
      const { group, ...filters } = link.dataset;
      setFilters(filters);
      applyFilters();
      if (group) showPage(1 + matching.findIndex((image) => image.group === Number(group)) / pageSize.value);
      section.scrollIntoView();
      section.focus();
    });
  }

  const saved = accessStorage((storage) => JSON.parse(storage.getItem(STORAGE_KEY)));
  setFilters(saved?.filters ?? {});
  // After a new inspection, a saved value may no longer be an option.
  for (const select of form.querySelectorAll("select")) select.selectedIndex = Math.max(0, select.selectedIndex);
  pageSize.value = saved?.pageSize ?? pageSize.value;
  applyFilters(saved?.page);
  renderGallery(document.querySelector("#suspects .thumbnails"), selectImages("likely errors").slice(0, 12), "likely errors");
  for (const container of document.querySelectorAll("[data-preview]")) {
    const members = selectImages("near-duplicates").filter((image) => image.group === Number(container.dataset.preview));
    renderGallery(container, members.slice(0, 6));
  }
})();
