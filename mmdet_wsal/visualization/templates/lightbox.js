(() => {
  const FIGURE_SELECTOR = "figure[data-lightbox]";
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.className = "lightbox";
  dialog.ariaLabel = "Enlarged image";
  dialog.innerHTML = `
    <div class="lightbox-stage"></div>
    <div class="lightbox-bar">
      <output></output>
      <button type="button" aria-label="Previous" title="Previous (←)">‹</button>
      <button type="button" aria-label="Next" title="Next (→)" autofocus>›</button>
      <button type="button" aria-label="Close" title="Close (Esc)">×</button>
    </div>
    <div class="lightbox-caption"></div>`;
  const [stage, toolbar, caption] = dialog.children;
  const [counter, previousButton, nextButton, closeButton] = toolbar.children;
  let group = document.body;
  let figures = [];
  let index = 0;

  // Skip the figures that the page's filters hide.
  const findFigures = () => [...group.querySelectorAll(FIGURE_SELECTOR)].filter((item) => item.getClientRects().length);
  const getOffset = () => group.lightboxPager?.getOffset() ?? 0;
  const getTotal = () => group.lightboxPager?.getTotal() ?? figures.length;

  function showFigure(requestedIndex) {
    index = requestedIndex;
    const position = getOffset() + index + 1;
    stage.replaceChildren(figures[index].firstElementChild.cloneNode(true));
    caption.replaceChildren(figures[index].querySelector("figcaption")?.cloneNode(true) ?? "");
    counter.value = `${position} of ${getTotal()}`;
    // Use aria-disabled: a `disabled` button loses focus, which breaks arrow-key navigation.
    previousButton.ariaDisabled = position === 1;
    nextButton.ariaDisabled = position === getTotal();
  }

  function showNeighbor(step) {
    if (figures[index + step]) return showFigure(index + step);
    const target = getOffset() + index + step;
    if (target < 0 || target >= getTotal()) return;
    group.lightboxPager.turnPage(step);
    figures = findFigures();
    showFigure(target - getOffset());
  }

  function openDialog(event) {
    const figure = event.target.closest(FIGURE_SELECTOR);
    if (!figure || event.target.closest("a, button, input")) return;
    event.preventDefault();
    group = figure.closest("[data-lightbox-group]") ?? document.body;
    figures = findFigures();
    showFigure(figures.indexOf(figure));
    dialog.showModal();
    // With its own history entry, the browser's Back button closes the dialog instead of leaving the page.
    if (!history.state?.isLightboxOpen) history.pushState({ isLightboxOpen: true }, "");
  }

  for (const figure of document.querySelectorAll(FIGURE_SELECTOR)) figure.tabIndex = 0;
  document.addEventListener("click", openDialog);
  document.addEventListener("keydown", (event) => {
    const step = event.altKey || event.metaKey ? 0 : { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (dialog.open && step) showNeighbor(step);
    else if (event.key === "Enter" || event.key === " ") openDialog(event);
  });
  previousButton.addEventListener("click", () => showNeighbor(-1));
  nextButton.addEventListener("click", () => showNeighbor(1));
  closeButton.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => {
    if (dialog.open) return; // reopened before this asynchronous event
    if (history.state?.isLightboxOpen) history.back();
    figures[index].focus();
  });
  window.addEventListener("popstate", () => {
    if (history.state?.isLightboxOpen) return;
    dialog.close();
    // Wait until the browser has restored the earlier scroll position, which may hide the last figure shown.
    const figure = figures[index];
    setTimeout(() => figure === document.activeElement && figure.scrollIntoView({ block: "nearest" }));
  });
})();
