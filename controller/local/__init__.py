"""Engines that are reached by URL, outside a cluster."""
