import numpy as np
import pytest
from PIL import Image
from toy_model import make_blob_image

from mmdet_wsal.data.records import NORMAL, Box, Dataset, Scan
from mmdet_wsal.data.store import save_dataset
from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.reading import read_frames
from mmdet_wsal.runtime.proposals import Proposals

PROPOSAL_COUNT = 6


@pytest.fixture(scope="session")
def simulate_predictions():
    """A factory of (supervisions, noisy proposals, classes) for strong, weak, normal and unlabelled images."""

    def simulate(image_count, seed=0, classes=("benign", "malignant")):
        rng = np.random.default_rng(seed)
        supervisions = []
        proposals = []
        for _ in range(image_count):
            corners = rng.uniform(0, 300, (PROPOSAL_COUNT, 2))
            boxes = np.hstack([corners, corners + rng.uniform(30, 90, (PROPOSAL_COUNT, 2))])
            gt_labels = rng.integers(len(classes), size=rng.choice(4, p=[0.3, 0.5, 0.1, 0.1]))
            gt_boxes = tuple(
                Box(tuple(boxes[i].tolist()), classes[label], "given") for i, label in enumerate(gt_labels)
            )
            image_label = gt_labels.max() if gt_boxes else len(classes)
            if not gt_boxes:
                supervisions.append(Supervision("normal", NORMAL))
            else:
                candidates = [
                    Supervision("strong", classes[image_label], gt_boxes),
                    Supervision("weak", classes[image_label]),
                    Supervision("unlabelled"),
                ]
                supervisions.append(candidates[rng.choice(3, p=[0.8, 0.15, 0.05])])
            logits = rng.normal(0, 1.2, (PROPOSAL_COUNT, len(classes) + 1))
            logits[:, -1] += 3
            logits[np.arange(len(gt_labels)), gt_labels] += 5
            probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
            image_logits = rng.normal(0, 1, len(classes) + 1) + 1.5 * np.eye(len(classes) + 1)[image_label]
            noisy_boxes = boxes + rng.normal(0, 4, boxes.shape)
            arrays = (noisy_boxes, probabilities, np.zeros((PROPOSAL_COUNT, 1)), image_logits)
            proposals.append(Proposals(*(array.astype(np.float32) for array in arrays)))
        return supervisions, proposals, classes

    return simulate


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """30 images. The test split has 8 of each label; the toy model predicts benign for its 2 wide malignant lesions."""
    root = tmp_path_factory.mktemp("dataset")
    scans = []
    for i in range(30):
        label = ("benign", "malignant", "normal")[i % 3]
        box = (40 + i, 30, 90 + i, 130) if label == "malignant" and i > 5 else (40 + i, 40, 140 + i, 90)
        pixels = np.full((180, 240), 120 + i, np.uint8) if label == "normal" else make_blob_image(box)
        name = f'secret {i} é "<b>.png'
        Image.fromarray(pixels).save(root / name)
        scans.append(
            Scan(
                id=i,
                path=name,
                width=240,
                height=180,
                pixel_hash=make_frame_from_array(pixels).pixel_hash,
                patient=f"secret-{i // 2}",
                split="test" if i < 24 else "val" if i < 28 else "train",
                label=label,
                columns={"Site": '<script>alert("x")</script>' if i < 12 else "North", "Name": f"secret name {i}"},
                boxes=() if label == "normal" else (Box(box, label, "given"),),
            )
        )
    dataset = Dataset(id="study", root=root, classes=("benign", "malignant"), scans=tuple(scans))
    save_dataset(dataset, root / "d.json")
    return dataset


@pytest.fixture(scope="session")
def clip_dataset(tmp_path_factory):
    """20 labelled val clips, one per patient. The toy model predicts malignant in 4 of a malignant clip's 8 frames."""
    root = tmp_path_factory.mktemp("clips")
    scans = []
    for index in range(20):
        label = ("benign", "malignant")[index % 2]
        wide = (40 + index, 40, 140 + index, 90)
        tall = (60, 20, 100 + 2 * index, 150)
        boxes = [wide] * 4 + [tall if label == "malignant" else wide] * 4
        first, *rest = (Image.fromarray(make_blob_image(box) + np.uint8(offset)) for offset, box in enumerate(boxes))
        first.save(root / f"{index}.gif", save_all=True, append_images=rest, duration=100)
        fields = {"path": f"{index}.gif", "width": 240, "height": 180, "patient": str(index), "label": label}
        for frame in read_frames(root / f"{index}.gif"):
            position = {"frame": frame.frame_index, "frames": frame.frame_count}
            scans.append(Scan(id=len(scans), pixel_hash=frame.pixel_hash, split="val", **position, **fields))
    dataset = Dataset(id="clips", root=root, classes=("benign", "malignant"), scans=tuple(scans))
    save_dataset(dataset, root / "d.json")
    return dataset
