"""Integrations. Each needs its extra."""
