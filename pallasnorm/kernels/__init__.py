"""Internal: Mosaic GPU kernel bodies and their launchers, on the arrays of one device."""
