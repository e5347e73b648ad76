"""Reaching hosts: transports, each host's agent, and its fork server."""
