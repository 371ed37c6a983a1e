"""Import of image directories, spreadsheets and annotation files into a dataset file.

The entry point is `prepare.prepare`, which is exported as `mmdet_wsal.prepare`.
"""
