"""Quantizing a whole model: the settings, the choice of layers, calibration and the fit."""
