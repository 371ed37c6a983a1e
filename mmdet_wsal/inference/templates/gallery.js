// The query string holds the state of the filters, so that it survives a reload.
for (const checkbox of document.querySelectorAll("header input")) {
  const stored = new URL(location).searchParams.get(checkbox.id);
  if (stored) checkbox.checked = stored === "true";
  checkbox.addEventListener("change", () => {
    const url = new URL(location);
    url.searchParams.set(checkbox.id, checkbox.checked);
    history.replaceState(history.state, "", url);
  });
}
