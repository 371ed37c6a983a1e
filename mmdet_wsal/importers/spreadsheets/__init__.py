"""Importing label spreadsheets: detecting the role of each column, and matching rows to images."""
