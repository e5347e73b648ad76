"""All knowledge of devices: finding them, planning processes for them, and entering them."""
