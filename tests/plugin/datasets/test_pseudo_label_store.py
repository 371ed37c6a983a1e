import torch

from mmdet_wsal.plugin.datasets import PseudoLabelStore


def test_store_after_state_dict_round_trip_keeps_entries_and_checkpoint_keys():
    store = PseudoLabelStore(3)
    store.set_boxes([0, 2], torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 8]]), torch.tensor([True, False]))
    store.set_labels([2], torch.tensor([0]))
    state = store.state_dict()
    store.set_labels([2], torch.tensor([1]))  # must not change `state`
    restored = PseudoLabelStore(3)
    restored.load_state_dict(state)
    assert set(state) == {"teacher_boxes", "teacher_is_sure", "teacher_labels"}
    assert restored.get_box(1) is None
    assert restored.get_box(2).tolist() == [[5, 6, 7, 8]]
    assert [restored.is_confident(index) for index in range(3)] == [True, False, False]
    assert [restored.get_label(index) for index in range(3)] == [None, None, 0]
