"""The inputs that a fit is calibrated on."""
