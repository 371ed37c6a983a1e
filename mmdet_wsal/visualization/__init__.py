"""Rendering shared by the commands: box overlays, class colors, fonts and HTML templates."""
