"""The presets, installed as the package `mmdet_wsal_configs`."""
