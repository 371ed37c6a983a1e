"""Reading CSV, TSV and Excel files as tables of text, and parsing the boxes in their cells."""
