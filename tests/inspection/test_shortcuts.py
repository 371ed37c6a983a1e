import numpy as np

from mmdet_wsal.data.records import Scan
from mmdet_wsal.inspection.shortcuts import find_shortcuts

CLASSES = ("benign", "malignant")


def test_find_shortcuts_reports_only_features_that_generalize_across_patients():
    rng = np.random.default_rng(0)
    scans = []
    for patient in range(200):
        is_malignant = patient % 2
        label = CLASSES[is_malignant]
        site = "north" if rng.random() < 0.1 + 0.8 * is_malignant else "south"
        columns = {
            "name": f"N{patient}",
            "age": f"{rng.normal(45 + 20 * is_malignant, 8):.3f}",
            "side": rng.choice(["L", "R"]),
        }
        fields = {"path": f"{site}/{label}/a.png", "width": int(rng.integers(300, 900)), "height": 400}
        scan = Scan(id=0, pixel_hash="", patient=str(patient), split="train", label=label, columns=columns, **fields)
        scans += [scan] * 3
    shortcuts = {shortcut.feature: shortcut for shortcut in find_shortcuts(scans, CLASSES)}
    assert shortcuts['The column "age"'].auc > 0.9
    assert 0.8 < shortcuts["The directory"].auc < 0.95
    assert shortcuts["The directory"].example.startswith(("north: ", "south: "))
    assert shortcuts['The column "name"'].auc == 0.5
    assert max(shortcuts['The column "side"'].auc, shortcuts["The image size"].auc) < 0.62
    assert find_shortcuts(scans[:30], CLASSES) == find_shortcuts([], CLASSES) == []
