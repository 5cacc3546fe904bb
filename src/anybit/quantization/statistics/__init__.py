"""What calibration shows of each weight: importance, Hessians and sensitivity."""
