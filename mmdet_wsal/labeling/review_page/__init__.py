"""The offline review page: a single HTML file, built from `templates/`, in which a reader answers a batch."""
