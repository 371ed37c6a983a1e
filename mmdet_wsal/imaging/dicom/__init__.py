"""DICOM decoding. Imported on first use, so that other formats don't load pydicom."""
