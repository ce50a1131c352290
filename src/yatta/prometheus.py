"""A runtime's metrics, for `prometheus_client`."""
