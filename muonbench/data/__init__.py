"""Labelled images: built-in data sets, `.npz` files and folders of class folders."""
