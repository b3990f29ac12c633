"""Twin, calibration, search and diagnosis. Pure: no I/O and no clock."""
