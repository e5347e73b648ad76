"""What the controller and an agent both need to know of, or do on, their own machine."""
