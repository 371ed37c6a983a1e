"""CSS and JavaScript of a full-screen image viewer, for inlining in an HTML page.

It opens any `<figure data-lightbox>` whose first child is the image, with an optional `<figcaption>`. Both are cloned
into a dialog, so their CSS selectors must not depend on the figure. Elements with the class `lightbox-only` are visible
only in the dialog.

The arrow keys move within the nearest `[data-lightbox-group]` ancestor, or else the page. A paginated group sets its
`lightboxPager` property to `{getOffset(), getTotal(), turnPage(step)}`, where `turnPage` refills it synchronously.
"""

from importlib.resources import files

_TEMPLATE_DIRECTORY = files("mmdet_wsal.visualization") / "templates"
LIGHTBOX_CSS = (_TEMPLATE_DIRECTORY / "lightbox.css").read_text(encoding="utf-8")
LIGHTBOX_JS = (_TEMPLATE_DIRECTORY / "lightbox.js").read_text(encoding="utf-8")  # include at the end of <body>
