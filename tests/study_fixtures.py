"""The `study` fixture, which generates input files and runs `prepare` on them."""

import json
import zlib

import numpy as np
import pytest
from PIL import Image

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.utils.errors import InputError


class Study:
    """Writes input files under the directory `images`, and imports them into the dataset file `out`."""

    def __init__(self, directory):
        self.folder = directory
        self.images = directory / "study"
        self.out = directory / "dataset.json"

    def make_path(self, name):
        """Return the path of `name` under `images`, creating its parent directories."""
        path = self.images / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    @staticmethod
    def make_pixels(key, size=(100, 80)):
        """Return smooth uint8 noise seeded by `key`. Different keys do not give near-duplicates."""
        noise = np.random.default_rng(zlib.crc32(key.encode())).integers(256, size=(12, 12), dtype=np.uint8)
        return np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC))

    def write_images(self, *names, like=None, size=(100, 80)):
        """Write one image per name. `like` overrides the seed, to create duplicates."""
        for name in names:
            Image.fromarray(self.make_pixels(like or name, size)).save(self.make_path(name))

    def write_mask(self, name, *boxes, size=(100, 80), mode="L", fill=255, ground=0):
        """Write a mask with background value `ground`. Each box is (x1, y1, x2, y2) or (x1, y1, x2, y2, fill)."""
        mask = Image.new(mode, size, ground)
        for box in boxes:
            mask.paste(box[4] if len(box) > 4 else fill, box[:4])
        mask.save(self.make_path(name))

    def write_file(self, name, content):
        """Write a string as text, and any other `content` as JSON."""
        self.make_path(name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return self.make_path(name)

    def assert_prepare_raises(self, message, *args, **options):
        with pytest.raises(InputError, match=message):
            self.prepare(*args, **options)
        assert not self.out.exists()

    def write_sheet(self, text, name="labels.csv", encoding="utf-8"):
        """Write a CSV file next to the image directory."""
        (self.folder / name).write_bytes(text.encode(encoding))
        return self.folder / name

    def write_dicom(self, name, pixels, colours="MONOCHROME2", regions=(), save=True, **tags):
        """Build an ultrasound DICOM dataset. Each region is (x0, y0, x1, y1), optionally with its spatial format."""
        import pydicom

        dicom = pydicom.Dataset()
        dicom.SOPClassUID = pydicom.uid.UltrasoundImageStorage
        dicom.SOPInstanceUID = pydicom.uid.generate_uid()
        dicom.set_pixel_data(pixels, colours, 8 * pixels.itemsize)
        dicom.update(tags)
        dicom.SequenceOfUltrasoundRegions = [pydicom.Dataset() for _ in regions]
        for item, region in zip(dicom.SequenceOfUltrasoundRegions, regions, strict=True):
            item.RegionSpatialFormat = region[4] if len(region) > 4 else 1
            item.RegionLocationMinX0, item.RegionLocationMinY0 = region[:2]
            item.RegionLocationMaxX1, item.RegionLocationMaxY1 = region[2:4]
        if save:
            dicom.save_as(self.make_path(name), enforce_file_format=True)
        return dicom

    def prepare(self, sheet=None, **options):
        """Run `prepare`, set `dataset` and `log_text`, and return the scans by file name."""
        labels = self.write_sheet(sheet) if isinstance(sheet, str) else sheet
        result = prepare(self.images, self.out, labels=labels, **options)
        self.dataset = load_dataset(self.out)
        assert self.dataset == result.dataset
        warnings = (f"{heading}: {detail}" for heading, details in result.notes.warnings.items() for detail in details)
        self.log_text = "\n".join([*result.notes.messages, *warnings])
        return {scan.path.removeprefix("study/"): scan for scan in self.dataset.scans}

    def import_labels(self, *args, **options):
        return {name: scan.label for name, scan in self.prepare(*args, **options).items()}

    def import_boxes(self, *args, **options):
        scans = self.prepare(*args, **options)
        return {name: sorted((*box.xyxy, box.label) for box in scan.boxes) for name, scan in scans.items()}


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)
