"""The fork server, and what runs inside each rank."""
