import torch

from mmdet_wsal.plugin.models.outputs import HeadOutputs, fuse_image_logits


def test_detector_outputs_normal_image_logits_scale_all_box_scores_equally():
    logits = torch.tensor([[[2.0, 1, 0], [0, 1, 1]]])
    outputs = HeadOutputs(torch.zeros(1, 2, 4), logits, torch.zeros(1, 2, 4), torch.ones(1, 2, dtype=torch.bool), None)
    baseline = outputs.to_detector_outputs(torch.zeros(2)).probabilities
    outputs = outputs._replace(image_logits=torch.tensor([[1, 3, 96]]).log())
    scaled = outputs.to_detector_outputs(torch.zeros(2)).probabilities
    torch.testing.assert_close(scaled[..., :2], baseline[..., :2] * 0.2)
    torch.testing.assert_close(scaled.sum(-1), torch.ones(1, 2))


def test_fuse_image_logits_opposing_class_changes_class_but_not_lesion_score():
    logits = torch.tensor([[[0.6, 0.2, 0.2]]]).log()
    fused = fuse_image_logits(logits, torch.tensor([[0.01, 0.27, 0.72]]).log(), 0.5).softmax(-1)
    torch.testing.assert_close(fused, torch.tensor([[[0.2, 0.6, 0.2]]]))
