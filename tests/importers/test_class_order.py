"""The severity order and the flagged classes."""

import pytest

from mmdet_wsal.utils.errors import InputError


@pytest.fixture
def class_study(study):
    study.write_images("carcinoma/a.png", "cyst/b.png", "fibroma/c.png", "metastasis/d.png")
    return study


def test_prepare_unknown_severity_order_raises(class_study):
    class_study.assert_prepare_raises("severity order.*--classes.*--flag-classes")
    class_study.prepare(classes=["cyst", "fibroma", "metastasis", "carcinoma"])
    assert class_study.dataset.flag_class_count == 1
    assert "Flagged: carcinoma. To flag others too, pass --flag-classes" in class_study.log_text


def test_prepare_flag_classes_are_ordered_last_and_persist(class_study):
    for flag_classes in (["Metastasis", "carcinoma"], []):
        class_study.prepare(flag_classes=flag_classes)
        assert class_study.dataset.classes == ("cyst", "fibroma", "metastasis", "carcinoma")
        assert class_study.dataset.flag_classes == ("metastasis", "carcinoma")
    with pytest.raises(InputError, match="must be the most severe"):
        class_study.prepare(classes=["carcinoma", "cyst", "fibroma", "metastasis"])


def test_prepare_unknown_flag_class_raises(class_study):
    class_study.assert_prepare_raises('"sarcoma" is not one of the classes', flag_classes=["sarcoma"])


def test_prepare_image_label_depending_on_unknown_order_raises(study):
    study.write_images("a.png", "b.png")
    sheet = "image,label,bbox_xyxy\na,cyst,5 5 30 30\na,fibroma,50 50 70 70\nb,carcinoma,5 5 30 30\n"
    study.assert_prepare_raises("a.png has lesions of the classes cyst and fibroma", sheet, flag_classes=["carcinoma"])


def test_prepare_with_class_order_check_disabled_sorts_alphabetically(class_study):
    class_study.prepare(allow=["class-order"])
    assert class_study.dataset.classes == ("carcinoma", "cyst", "fibroma", "metastasis")
