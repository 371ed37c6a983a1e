"""Parsers for other tools' files: COCO, Pascal VOC, YOLO, CVAT, Label Studio, LabelMe, VIA and spreadsheets."""
