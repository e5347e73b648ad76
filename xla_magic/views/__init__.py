"""How a run is shown: widgets, HTML and text, all drawn from the Run."""
