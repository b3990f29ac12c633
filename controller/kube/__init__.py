"""Workloads in a Kubernetes cluster."""
